"""Pickles name only public classes, so that private code can change without a migration."""

import copy
import io
import pickle

import pytest
from support.stored_models import ESTIMATOR_CASES, INDEX_CASES, create_index, fit_estimator

import knnfast


def list_pickled_names(value):
    """Return the classes and functions of knnfast that a pickle of `value` names."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "knnfast":
                names.add(name)
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(value))).load()
    return names


@pytest.mark.parametrize("name", ESTIMATOR_CASES)
def test_pickled_estimator_names_only_public_classes(name):
    expected = set() if name == "components_analysis" else {"restore"}  # it has no private state
    assert list_pickled_names(fit_estimator(name)) - set(knnfast.__all__) == expected


@pytest.mark.parametrize("name", INDEX_CASES)
def test_pickled_index_names_only_its_class(name, tmp_path):
    create_index(name).save(tmp_path / "index")
    for index in (create_index(name), knnfast.Index.load(tmp_path / "index")):
        assert list_pickled_names(index) == {"Index"}


@pytest.mark.parametrize("name", ["classifier_ovo", "mlknn", "imputer_gower", "classifier_cv", "centroid"])
def test_shallow_copy_shares_the_fitted_state_and_deep_copy_does_not(name):
    model = fit_estimator(name)
    assert copy.copy(model)._get_state() is model._get_state()
    assert copy.deepcopy(model)._get_state() is not model._get_state()


def test_pickle_keeps_attributes_that_the_user_set():
    model = fit_estimator("classifier")
    model.note = "trained on Monday"
    assert pickle.loads(pickle.dumps(model)).note == "trained on Monday"
