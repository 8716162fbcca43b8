from timm.data import ImageNetInfo

from robustkit.data.classes import get_imagenet_ids
from robustkit.evaluation.subsets import resolve_class_groups


def test_imagenet_groups_cover_dog_and_bird_classes():
    groups, describe_class = resolve_class_groups(get_imagenet_ids(), {}), ImageNetInfo().index_to_description
    assert (len(groups["dogs"]), len(groups["birds"])) == (118, 59)
    boundary_names = [
        describe_class(output).split(",")[0]
        for name in ("dogs", "birds")
        for output in (groups[name][0], groups[name][-1])
    ]
    assert boundary_names == ["Chihuahua", "Mexican hairless", "cock", "albatross"]
