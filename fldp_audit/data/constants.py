"""Ranges and categories of the built-in tables. The data is public, so they cost no budget."""

from fldp_audit.schema.codes import Scaling
from fldp_audit.study import ColumnFacts


def _range(low: float, high: float, *, missing: bool = False) -> ColumnFacts:
    return ColumnFacts(range=(low, high), missing=missing)


def _one_of(names: str) -> ColumnFacts:
    return ColumnFacts(categories=tuple(names.split()))


MNIST_MEAN, MNIST_STD = 0.1307, 0.3081  # of pixels from 0 to 1
BUILT_IN_PIXELS = Scaling(scale=1 / MNIST_STD, centre=(MNIST_MEAN,))
_YES_NO = ColumnFacts(kind="yes/no")

HEART = {
    "age": _range(30, 78),
    "sex": _YES_NO,
    "cp": _one_of("1 2 3 4"),
    "trestbps": ColumnFacts(range=(85, 180), missing_values=("0",)),
    # Two hospitals wrote 0 where they did not measure.
    "chol": ColumnFacts(range=(100, 400), missing=True, missing_values=("0",)),
    "fbs": _YES_NO,
    "restecg": _one_of("0 1 2"),
    "thalach": _range(75, 200),
    "exang": _YES_NO,
    "oldpeak": _range(-2, 3.6),
    "slope": _one_of("1 2 3"),
    "ca": _range(-2, 3),
    "thal": _one_of("3 6 7"),
}

ACUTE = {"temperature": _range(34, 43.5)} | dict.fromkeys(
    ["nausea", "lumbar-pain", "urine-pushing", "micturition-pains", "burning"], _YES_NO
)

ADULT = {
    "age": _range(5, 73),
    "workclass": _one_of(
        "Private Self-emp-not-inc Self-emp-inc Federal-gov Local-gov State-gov Without-pay "
        "Never-worked"
    ),
    "fnlwgt": _range(0, 450_000),
    "education": _one_of(
        "Preschool 1st-4th 5th-6th 7th-8th 9th 10th 11th 12th HS-grad Some-college Assoc-voc "
        "Assoc-acdm Bachelors Masters Prof-school Doctorate"
    ),
    "education-num": _range(4, 16),
    "marital-status": _one_of(
        "Married-civ-spouse Married-AF-spouse Married-spouse-absent Divorced Separated Widowed "
        "Never-married"
    ),
    "occupation": _one_of(
        "Adm-clerical Armed-Forces Craft-repair Exec-managerial Farming-fishing Handlers-cleaners "
        "Machine-op-inspct Other-service Priv-house-serv Prof-specialty Protective-serv Sales "
        "Tech-support Transport-moving"
    ),
    "relationship": _one_of("Wife Husband Own-child Other-relative Not-in-family Unmarried"),
    "race": _one_of("Amer-Indian-Eskimo Asian-Pac-Islander Black Other White"),
    "sex": _one_of("Female Male"),
    "capital-gain": _range(-10_000, 10_000),
    "capital-loss": _range(-2500, 2500),
    "hours-per-week": _range(10, 70),
    "native-country": _one_of(
        "Cambodia Canada China Columbia Cuba Dominican-Republic Ecuador El-Salvador England France "
        "Germany Greece Guatemala Haiti Holand-Netherlands Honduras Hong Hungary India Iran "
        "Ireland Italy Jamaica Japan Laos Mexico Nicaragua Outlying-US(Guam-USVI-etc) Peru "
        "Philippines Poland Portugal Puerto-Rico Scotland South Taiwan Thailand Trinadad&Tobago "
        "United-States Vietnam Yugoslavia"
    ),
}

# The centre and spread of each measurement's mean, standard error and worst value.
_BREAST_CANCER = {
    "radius": ((14, 3.5), (0.41, 0.28), (16, 4.8)),
    "texture": ((19, 4.3), (1.2, 0.55), (26, 6.1)),
    "perimeter": ((92, 24), (2.9, 2), (110, 34)),
    "area": ((650, 350), (40, 45), (880, 570)),
    "smoothness": ((0.096, 0.014), (0.007, 0.003), (0.13, 0.023)),
    "compactness": ((0.1, 0.053), (0.025, 0.018), (0.25, 0.16)),
    "concavity": ((0.089, 0.08), (0.032, 0.03), (0.27, 0.21)),
    "concave points": ((0.049, 0.039), (0.012, 0.0062), (0.11, 0.066)),
    "symmetry": ((0.18, 0.027), (0.021, 0.0083), (0.29, 0.062)),
    "fractal dimension": ((0.063, 0.0071), (0.0038, 0.0026), (0.084, 0.018)),
}
BREAST_CANCER = {
    column: _range(centre - 2.5 * spread, centre + 2.5 * spread)
    for name, scales in _BREAST_CANCER.items()
    for column, (centre, spread) in zip(
        (f"mean {name}", f"{name} error", f"worst {name}"), scales, strict=True
    )
}
