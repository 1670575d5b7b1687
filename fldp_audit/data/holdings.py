"""The rows as the clients hold them. Only a site and the data's owner may have this."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.encoding import encode_labels, scaled, unscaled
from fldp_audit.data.split import Split, grouped
from fldp_audit.engine import People, Records
from fldp_audit.schema import Encoding
from fldp_audit.schema.codes import Scaling
from fldp_audit.schema.schema import numbered
from fldp_audit.study import UnitName

_NOBODY = -1


class Holdings:
    """An *owner* is the unit that a row belongs to, and a *place* is one owner at one client."""

    def __init__(self, dataset: Dataset, split: Split, unit: UnitName, device: str = "cpu") -> None:
        self.dataset, self.split, self.unit, self.device = dataset, split, unit, device
        self.clients = len(split.members)
        self._encoded: tuple[Encoding, Records] | None = None

    @property
    def names(self) -> list[str]:
        """The clients as their owner knows them. The schema says what they are called in public."""
        return self.split.names or [numbered(client) for client in range(self.clients)]

    def as_client(self, client: int, names: list[str]) -> "Holdings":
        """These rows of a single client as that one among the named, of whom the others have none here."""
        (own,), split = self.split.members, self.split
        members = [own if k == client else own[:0] for k in range(len(names))]
        split = replace(split, names=names, client_of=split.client_of + client, members=members)
        return Holdings(self.dataset, split, self.unit, self.device)

    def only(self, client: int) -> "Holdings":
        """The inverse of `as_client`."""
        split = self.split
        split = replace(
            split,
            names=[self.names[client]],
            client_of=split.client_of - client,
            members=[split.members[client]],
        )
        return Holdings(self.dataset, split, self.unit, self.device)

    @cached_property
    def owner_of(self) -> Indices:
        """A test set of its own does not say whose its rows are, unless each is its own unit."""
        if self.unit == "record":
            return np.arange(len(self.dataset))
        people = self.dataset.people
        owners = people.codes if people and self.unit == "person" else self.split.client_of
        unowned = False if self.dataset.is_test is None else self.dataset.is_test
        return np.where(unowned, _NOBODY, owners).astype(np.int64)

    @cached_property
    def place_of(self) -> Indices:
        if self.unit == "record":
            return self.owner_of
        keys = self.split.client_of * len(self.dataset) + self.owner_of
        keys = np.where(self.owner_of == _NOBODY, -1 - np.arange(len(keys)), keys)
        return np.unique(keys, return_inverse=True)[1]

    def places_among(self, rows: Indices) -> int:
        return len(rows) if self.unit == "record" else len(np.unique(self.place_of[rows]))

    @cached_property
    def held_out(self) -> list[Indices]:
        """Each client's rows for the published metrics. A row of an unknown owner cannot be protected."""
        test = self.split.test
        rows = np.sort(self.split.outsiders if _NOBODY in self.owner_of[test] else test)
        return grouped(rows, self.split.client_of[rows], self.clients)

    @cached_property
    def sites_of_owners(self) -> Indices:
        """At how many clients each owner has rows in use."""
        rows = np.concatenate([*self.split.members, self.split.outsiders])
        one_a_place = rows[np.unique(self.place_of[rows], return_index=True)[1]]
        return np.bincount(self.owner_of[one_a_place])

    def row_weights(self, rows: Indices, sites_per_person: int) -> Floats:
        """Guarantee: a unit's weights add up to at most 1 over all its sites, if it keeps to the cap."""
        places = self.place_of[rows]
        return np.asarray(1 / np.bincount(places)[places] / sites_per_person)

    def sampled_units(self, rows: Indices) -> Indices:
        """What a client that holds `rows` draws its batches from: people's places, or else rows."""
        return np.unique(self.place_of[rows]) if self.unit == "person" else rows

    @cached_property
    def trained(self) -> list[Indices]:
        return [self.sampled_units(rows) for rows in self.split.members]

    def records(self, encoding: Encoding) -> Records:
        """All rows, encoded. The latest are kept, and unscaled ones are scaled in place."""
        if self._encoded is None or self._encoded[0] != encoding:
            features = scaled(self._unscaled(encoding), encoding)
            labels = torch.from_numpy(encode_labels(self.dataset, encoding)).to(self.device)
            rows = np.arange(len(labels))
            people = People.of(rows, self.place_of) if self.unit == "person" else None
            self._encoded = (
                encoding,
                Records(torch.from_numpy(features).to(self.device), labels, people),
            )
        return self._encoded[1]

    def _unscaled(self, encoding: Encoding) -> np.ndarray:
        """The pass that takes the means has just made these."""
        if (
            encoding.scaling
            and self._encoded
            and self._encoded[0] == replace(encoding, scaling=Scaling(1.0))
        ):
            return self._encoded[1].features.cpu().numpy()
        return unscaled(self.dataset, encoding)

    def groups_of(self, rows: Indices) -> dict[str, Indices]:
        return {
            name: each.codes[rows].astype(np.int64) for name, each in self.dataset.groups.items()
        }
