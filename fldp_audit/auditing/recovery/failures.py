"""An attack may ask more of a user's model than training did. If that fails, the audit goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fldp_audit.auditing.games import Skipped
from fldp_audit.common.errors import Failure, Refusal

logger = logging.getLogger(__name__)

_LONGEST_REASON = 160


def does_not_work(attack: str, failure: Exception) -> str:
    reason = str(failure).strip().partition("\n")[0].partition(". ")[0][:_LONGEST_REASON]
    return f"{attack} does not work on this model ({reason.rstrip('.') or type(failure).__name__})."


@contextmanager
def skippable(attack: str, skipped: list[str]) -> Iterator[None]:
    """If the attack is skipped or fails, the reason is added to `skipped`, once."""
    try:
        yield
    except (Refusal, Failure):
        raise
    except Exception as failure:  # the model's own code may raise anything
        logger.debug("%s stopped.", attack, exc_info=True)
        reason = str(failure) if isinstance(failure, Skipped) else does_not_work(attack, failure)
        skipped += {reason} - set(skipped)
