"""Which rows each client trains on, and which are held out.

This sets up the simulation: it decides what each site holds, and the guarantee is about those
holdings. It follows from the seed, and all of a person's rows land on the same side.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.study import MAX_CLIENTS, Study

_DEFAULT_CLIENTS = 10
_MOST_DEFAULT_SITES = 100  # more than this, such as writers, are grouped unless they are the unit
_FEWEST_ROWS_BY_DEFAULT = 100


@dataclass(frozen=True)
class Split:
    names: list[str]
    client_of: Indices  # for every row; also the client that a held-out row would have been at
    members: list[Indices]  # each client's training rows
    outsiders: Indices  # left out of training by the same lottery that picked the members
    test: Indices

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for rows in (*self.members, self.outsiders, self.test):
            digest.update(np.append(rows, -1).data)
        return digest.hexdigest()


def _spread(order: Indices, count: int) -> Indices:
    """`count` of the places in `order`, evenly apart."""
    return order[((np.arange(count) + 0.5) * len(order) / max(count, 1)).astype(np.int64)]


def _dirichlet(labels: Indices, clients: int, alpha: float, random: np.random.Generator) -> Indices:
    """Each class is spread over the clients by a Dirichlet draw. Their sizes ignore the labels."""
    shares = random.dirichlet(np.full(clients, alpha), labels.max() + 1) + 1e-12
    fewest = min(10, len(labels) // clients // 2 + 1)  # so that no client is left without rows
    sizes = fewest + random.multinomial(
        len(labels) - clients * fewest, shares.sum(axis=0) / shares.sum()
    )
    left, counts = np.bincount(labels), []
    for size, share in zip(
        sizes, (shares / np.cumsum(shares[:, ::-1], axis=1)[:, ::-1]).T, strict=True
    ):
        taken = np.minimum((size * left * share / (left @ share)).astype(np.int64), left)
        counts.append(taken + random.multivariate_hypergeometric(left - taken, size - taken.sum()))
        left = left - counts[-1]
    client_of, shuffled = np.empty(len(labels), np.int64), random.permutation(len(labels))
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    client_of[by_label] = np.repeat(
        np.tile(np.arange(clients), len(shares)), np.transpose(counts).ravel()
    )
    return client_of


def _natural(
    dataset: Dataset, pool: Indices, study: Study, random: np.random.Generator
) -> tuple[list[str], Indices]:
    if dataset.sites is None:
        raise Refusal(
            "This data has no sites. Name a column with --client-column, or use --partition iid."
        )
    present, site_of = np.unique(dataset.sites.codes[pool], return_inverse=True)
    many = len(present) > _MOST_DEFAULT_SITES and study.unit != "client" and not study.client_column
    clients = study.clients or (_DEFAULT_CLIENTS if many else len(present))
    if clients > len(present):
        raise Refusal(f"The data has {len(present)} sites, which cannot make {clients} clients.")
    if clients > MAX_CLIENTS:
        raise Refusal(
            f"The data has {clients:,} sites; group them into at most {MAX_CLIENTS:,} with"
            " --clients."
        )
    if clients == len(present):
        return [dataset.sites.names[site] for site in present], site_of
    return _numbered(clients), (random.permutation(len(present)) % clients)[site_of]


def _numbered(clients: int) -> list[str]:
    return [f"client {number + 1}" for number in range(clients)]


def split(dataset: Dataset, study: Study) -> Split:
    random = np.random.default_rng(study.seed)
    is_test = np.zeros(len(dataset), bool) if dataset.is_test is None else dataset.is_test
    pool = np.flatnonzero(~is_test)
    if dataset.people is None:
        first_row = holder_of = np.arange(len(pool))
    else:
        _, first_row, holder_of = np.unique(
            dataset.people.codes[pool], return_index=True, return_inverse=True
        )
    holders = len(first_row)

    partition = study.partition or ("iid" if dataset.sites is None else "natural")
    if partition == "natural":
        names, client_of = _natural(dataset, pool, study, random)
    else:
        trained = min(holders, study.max_records or holders)
        # Where the unit is the client, the number of rows is private.
        fitting = _DEFAULT_CLIENTS if study.unit == "client" else trained // _FEWEST_ROWS_BY_DEFAULT
        names = _numbered(study.clients or min(max(fitting, 2), _DEFAULT_CLIENTS))
        if len(names) > holders:
            raise Refusal(f"{holders:,} rows or people cannot be dealt to {len(names):,} clients.")
        if partition == "iid":
            client_of = (random.permutation(holders) % len(names))[holder_of]
        else:
            labels = dataset.labels.codes[pool][first_row].astype(np.int64)
            client_of = _dirichlet(labels, len(names), study.dirichlet_alpha, random)[holder_of]

    # Random within each client and even across them. Each client keeps at least one.
    order = random.permutation(holders)
    order = order[np.argsort(client_of[first_row][order], kind="stable")]
    trains = np.zeros(holders, bool)
    held_out = (
        min(study.reserve, holders // 20)
        if is_test.any()
        else max(round(holders * study.test_share), 1)
    )
    count = min(holders - held_out, study.max_records or holders)
    trains[_spread(order, count)] = True
    for client in np.setdiff1d(np.arange(len(names)), client_of[trains[holder_of]]):
        trains[random.choice(holder_of[client_of == client])] = True

    member = trains[holder_of]
    outsiders = random.permutation(pool[~member])
    test = random.permutation(np.flatnonzero(is_test)) if is_test.any() else outsiders
    if not len(test) or count < len(names):
        raise Refusal(
            f"{count:,} rows or people to train on are too few for {len(names):,} clients and a"
            " test set."
        )
    everyone = np.zeros(len(dataset), np.int64)
    everyone[pool] = client_of
    by_client = pool[member][np.argsort(client_of[member], kind="stable")]
    members = np.split(by_client, np.cumsum(np.bincount(client_of[member]))[:-1])
    return Split(names, everyone, members, outsiders, test)
