"""The scikit-learn estimators. Pickles name the public modules and `_state`, so those cannot move."""
