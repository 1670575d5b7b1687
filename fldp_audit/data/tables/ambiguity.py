"""Cells such as 1,234 and 01/02/2024, which can be read in two ways. Each file settles its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.arrays import Mask
from fldp_audit.data.dataset import Inference
from fldp_audit.data.tables.cells import Cells, Source
from fldp_audit.data.tables.texts import Texts
from fldp_audit.study import flag


@dataclass(frozen=True)
class Ambiguity:
    """Two ways of reading the distinct texts of one column."""

    option: str  # by which the user can settle it
    question: str  # the end of the sentence "This cell may ..."
    readings: dict[Any, NDArray[np.float64]]  # NaN where a text cannot be read that way
    presumed: Callable[[Source, slice], Mask]  # texts that go the first way unless others object
    # The rows in which a cell of any column can be read only that way.
    in_other_columns: Callable[[Any, slice], Mask | bool] = lambda way, rows: False

    def _remedy(self, cells: Cells, source: Source) -> str:
        choices = " or ".join(f"{flag(self.option)} {way}" for way in self.readings)
        alone = f', or for this file alone with {self.option} under [files."{source}"] in the study file'
        return f"Say which with {choices}{alone if len(cells.sources) > 1 else ''}."

    def read(
        self, cells: Cells, name: str, texts: Texts
    ) -> tuple[NDArray[np.float64], list[Inference]]:
        """Each row's value, and the choices that were made from other cells.

        Guarantee: a cell that fits both ways is read as declared, as presumed, or as the evidence of
        an inference says. Evidence for both ways or for neither leads to a refusal, so that one
        private cell never changes how the others are read.
        """
        (usual, first), (other, second) = self.readings.items()
        needs = {
            usual: np.isnan(second) & ~np.isnan(first),
            other: np.isnan(first) & ~np.isnan(second),
        }
        is_ambiguous = (first != second) & ~np.isnan(first + second)
        values, inferences = np.where(np.isnan(first), second, first)[texts.index], []
        for source, rows in cells.parts:
            index, way = texts.index[rows], getattr(source.facts, self.option)
            if way:
                objecting = needs[other if way == usual else usual][index]
                if objecting.any():
                    problem = (
                        f"does not fit {flag(self.option)} {way}. {self._remedy(cells, source)}"
                    )
                    raise cells.refuse(rows.start + int(objecting.argmax()), name, problem)
            elif (unsure := is_ambiguous[index]).any():
                presumed = unsure & self.presumed(source, rows)[index]
                evidence = {usual: needs[usual][index] | presumed, other: needs[other][index]}
                if not (evidence[other] | (unsure & ~presumed)).any():
                    continue
                if (evidence[usual] | evidence[other]).mean() < 0.5:
                    evidence = {w: e | self.in_other_columns(w, rows) for w, e in evidence.items()}
                problem = f"may {self.question}. {self._remedy(cells, source)}"
                doubt = cells.refuse(rows.start + int(unsure.argmax()), name, problem)
                if evidence[usual].any() == evidence[other].any():
                    raise doubt
                way = usual if evidence[usual].any() else other
                inferences.append(
                    Inference(rows.start + np.flatnonzero(evidence[way]), str(doubt), rows)
                )
            if way:
                values[rows] = self.readings[way][index]
        return values, inferences
