"""The model that a run released."""

from torch import nn

from fldp_audit.common.errors import Refusal
from fldp_audit.store.contents import MODEL_FILE
from fldp_audit.store.shared import SharedFolder


def with_released_weights(model: nn.Module, shared: SharedFolder) -> nn.Module:
    try:
        model.load_state_dict(shared.read_tensors(MODEL_FILE))
    except RuntimeError as problem:
        raise Refusal(f"The weights do not fit this model: {problem}") from problem
    return model.eval()
