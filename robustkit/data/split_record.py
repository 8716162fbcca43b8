"""Records by content which images a run trained, validated and tested on."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from robustkit.data.copies import group_copies
from robustkit.data.identity import Identities, concatenate_identities
from robustkit.runtime import files
from robustkit.runtime.errors import UserError

Roles = NDArray[np.uint8]


class Role(IntEnum):
    """The use of an image by a run. An image with several roles has the lowest. The values are stored."""

    TRAIN = 0
    """Also any image that an earlier run, from whose weights this one started, trained or validated on."""
    VALIDATION = 1
    TEST = 2
    UNSEEN = 3


@dataclass(frozen=True)
class SplitRecord:
    """The identity and the role of each distinct image of a run, sorted by hash."""

    identities: Identities
    roles: Roles
    is_content_ordered: bool = True
    """False if the run reads its images in the order of its data set. It is not stored."""

    @classmethod
    def from_roles(cls, identities_by_role: Mapping[Role, Identities]) -> "SplitRecord":
        roles = sorted(identities_by_role)
        identities = concatenate_identities([identities_by_role[role] for role in roles])
        image_roles = np.repeat(np.array(roles, np.uint8), [len(identities_by_role[role]) for role in roles])
        first_indices = np.unique(identities.hashes, return_index=True)[1]
        return cls(identities.select_subset(first_indices), image_roles[first_indices])

    @classmethod
    def read(cls, path: Path) -> "SplitRecord":
        """Read the file that `write` wrote, or raise a `UserError` if it is missing or corrupt."""
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            return cls(Identities(arrays["hashes"], arrays["thumbnails"]), arrays["roles"])
        except (OSError, SafetensorError, KeyError) as error:
            raise UserError(f"{path.parent} is corrupt: cannot read {path.name} ({error}).") from None

    def write(self, path: Path) -> None:
        files.write_bytes(path, safetensors.numpy.save({"roles": self.roles, **vars(self.identities)}))

    def add_training_images(self, identities: Identities) -> "SplitRecord":
        """Return a record that also has those of `identities` that this one lacks, in the role `TRAIN`."""
        by_role = {role: self.identities.select_subset(self.roles == role) for role in Role}
        new_identities = identities.select_subset(~np.isin(identities.hashes, self.identities.hashes))
        return self.from_roles(by_role | {Role.TRAIN: concatenate_identities([by_role[Role.TRAIN], new_identities])})

    def select_seen_images(self) -> Identities:
        """Return the images that influenced the weights."""
        return self.identities.select_subset(self.roles < Role.TEST)

    def find_roles(self, identities: Identities) -> Roles:
        """Return the role of each image: that of its exact copy, or else the lowest of its near copies."""
        roles = np.full(len(identities), Role.UNSEEN, np.uint8)
        is_recorded = np.isin(identities.hashes, self.identities.hashes)
        roles[is_recorded] = self.roles[np.searchsorted(self.identities.hashes, identities.hashes[is_recorded])]
        if len(self.roles) and not is_recorded.all():
            groups = group_copies(concatenate_identities([self.identities, identities.select_subset(~is_recorded)]))
            group_roles = np.full(groups.max() + 1, Role.UNSEEN, np.uint8)
            np.minimum.at(group_roles, groups[: len(self.roles)], self.roles)
            roles[~is_recorded] = group_roles[groups[len(self.roles) :]]
        return roles

    def has_most_images(self, role: Role, found_count: int) -> bool:
        """Return True if `found_count` is more than half of the recorded images in `role`."""
        return 2 * found_count > int(np.count_nonzero(self.roles == role)) > 0
