"""What is written beside a released model for the people who will use it."""

import numpy as np

from fldp_audit.api.predicting import as_csv
from fldp_audit.common.atomic import write_atomically
from fldp_audit.data.dataset import Dataset
from fldp_audit.models.architecture import Architecture
from fldp_audit.models.released import with_released_weights
from fldp_audit.prediction.released import Released, names_of_categories
from fldp_audit.reporting.model_card import write_model_card
from fldp_audit.store.contents import CARD_FILE
from fldp_audit.store.folder import RunFolder
from fldp_audit.study import Study


def described_model(
    folder: RunFolder,
    study: Study,
    architecture: Architecture,
    dataset: Dataset | None,
    *,
    anew: bool,
) -> Released:
    """The model with its owner's names for the categories. Its card and its coefficients are then on disk."""
    shared, encoding = folder.shared, folder.shared.encoding
    model = with_released_weights(architecture.build(encoding), shared)
    released = Released(shared, model, study.data.encoder)
    released.names = names_of_categories(dataset, encoding.columns) if dataset else {}
    if shared.manifest.format < 3 or ((shared.path / CARD_FILE).exists() and not anew):
        return released
    if released.has_coefficients:
        found = released.coefficients()
        texts = {
            key: np.array([getattr(e, key) for e in found], object)
            for key in ("output", "column", "term")
        }
        content = as_csv(texts | {"coefficient": np.array([each.value for each in found])})
        write_atomically(folder.private.path / "coefficients.csv", content)
    write_model_card(shared)
    return released
