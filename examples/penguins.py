"""Diagnose a table of mixed types, impute its missing values, and tune, explain and plot a classifier.

    python examples/penguins.py [output.png]

Requires pandas and Matplotlib.
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib import pyplot
from sklearn.model_selection import train_test_split

import knnfast
from knnfast import plot

# The table has missing values, categorical columns, and numeric columns in different units.
penguins = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv")
features = penguins.drop(columns=["species", "sex"])
print(knnfast.diagnose(features, penguins["species"]))

filled = knnfast.KNNImputer(metric="gower").fit_transform(penguins)
print("\nImputed bill depths")
print(filled.loc[penguins["bill_depth_mm"].isna(), ["species", "island", "bill_depth_mm"]])

# One model predicts both targets. Gower distance accepts missing values in X, but y must be complete.
has_sex_label = penguins["sex"].notna()
X_train, X_test, y_train, y_test = train_test_split(
    features[has_sex_label], penguins.loc[has_sex_label, ["species", "sex"]], random_state=0
)
model = knnfast.KNeighborsClassifierCV(metric="gower").fit(X_train, y_train)
print(f"\nBest parameters: {model.best_params_}")
print(f"Species and sex are both correct in {model.score(X_test, y_test):.1%} of the test rows")

unlabeled_row = features[~has_sex_label].dropna()[:1]
predicted_labels = ", ".join(model.predict(unlabeled_row)[0])
print(f"\nPenguin {unlabeled_row.index[0]} has no recorded sex. Predicted: {predicted_labels}")
print(model.explain(unlabeled_row))

bill_columns = ["bill_length_mm", "bill_depth_mm"]
bill_model = knnfast.KNeighborsClassifierCV(scale="standard").fit(filled[bill_columns], filled["species"])

# NearestShrunkenCentroid needs features in comparable units.
measurements = filled[[*bill_columns, "flipper_length_mm", "body_mass_g"]]
centroid_model = knnfast.NearestShrunkenCentroid().fit(measurements / measurements.std(), filled["species"])

figure, (cv_axes, boundary_axes, centroid_axes) = pyplot.subplots(
    1, 3, figsize=(15, 4.8), layout="constrained"
)
plot.cv_curve(model, ax=cv_axes)
cv_axes.set_title("Choosing k for species and sex")
plot.decision_boundary(bill_model, filled[bill_columns], filled["species"], ax=boundary_axes)
boundary_axes.set_title("Species by bill size")
plot.centroid_profiles(centroid_model, ax=centroid_axes)
centroid_axes.set_title("Shrunken centroids of the species")

output_path = sys.argv[1] if len(sys.argv) > 1 else "penguins.png"
figure.savefig(output_path)
print(f"\nSaved {output_path}")
