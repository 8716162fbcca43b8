"""Class balancing of skewed training sets."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustkit
from robustkit import Plugin, UserError, hookimpl
from robustkit.training.balance import sample_balanced_order
from tests.helpers import QUICK_SETTINGS
from tests.training.helpers import create_skewed_data


@given(st.lists(st.sampled_from([0, 0, 0, 0, 2, 5]), min_size=1, max_size=80), st.integers(0, 9))
def test_balanced_order_samples_classes_equally(labels, seed):
    labels = np.array(labels)
    order = sample_balanced_order(labels, np.random.default_rng(seed))
    sample_counts, classes = np.bincount(order, minlength=len(labels)), np.unique(labels)
    assert len(order) == len(labels)
    for label in classes:
        assert abs(sample_counts[labels == label].sum() - len(labels) / len(classes)) < len(classes)
        assert sample_counts[labels == label].max() <= np.ceil(
            np.ceil(len(labels) / len(classes)) / (labels == label).sum()
        )


class LabelRecorder(Plugin):
    def __init__(self):
        super().__init__()
        self.labels = []

    @hookimpl
    def training_batch(self, images, labels):
        self.labels.extend(labels.tolist())
        return images, labels


@pytest.mark.parametrize(("settings", "rare_class_fraction"), [({}, 0.5), ({"balance": "none"}, 0.1)])
def test_rare_class_is_oversampled_by_default(settings, rare_class_fraction):
    robustkit.train(
        data=create_skewed_data(), plugins=["natural", recorder := LabelRecorder()], **QUICK_SETTINGS | settings
    )
    assert np.mean(recorder.labels) == pytest.approx(rare_class_fraction, abs=0.02)


def test_run_stored_without_balance_resumes_unbalanced():
    settings = QUICK_SETTINGS | {"data": create_skewed_data(), "out": "run"}
    config = robustkit.train(plugins=["natural", LabelRecorder()], balance="none", **settings).run / "config.toml"
    config.write_text(re.sub(r"(?m)^(balance|head_warmup) = .*\n", "", config.read_text()))
    assert robustkit.train(plugins=["natural", LabelRecorder()], resume=True, **settings).history
    with pytest.raises(UserError, match="balance was none and is now auto"):
        robustkit.train(plugins=["natural", LabelRecorder()], resume=True, balance="auto", **settings)
