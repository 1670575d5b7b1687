"""A run across machines, as one of its sites can attack it."""

import math
from dataclasses import replace

import numpy as np

from fldp_audit.auditing.owned_run import OwnedRun
from fldp_audit.engine.vectors import noise_like
from fldp_audit.federation.exhibits import Exhibit
from fldp_audit.federation.transcript import KeptRound
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.trust import Local


def note_on_own_site(plan: Plan) -> str:
    note = (
        "This site has its own rows and updates alone. So its shadow models stand for this site and not"
        " for the whole federation, and no other site was played."
    )
    if plan.trust.server_sees_updates:
        return note
    return (
        f"{note} The server was given this site's updates under fresh noise of the other sites' size,"
        " as one that knew all their rows would see them."
    )


def at_own_site(run: OwnedRun, site: int) -> OwnedRun:
    """With the site as the only client. The ledger, and so all that the claim allows, stays as it is."""
    plan, client, trust, std = run.plan, run.plan.clients[site], run.plan.trust, 0.0
    if not trust.server_sees_updates:
        others = plan.clients_per_round - 1
        std, trust = float(plan.update_noise_stds[site]) * math.sqrt(others), Local()
        client = replace(client, noise_multiplier=client.noise_multiplier * math.sqrt(others + 1))

    def seen(kept: KeptRound) -> KeptRound:
        updates = kept.updates + noise_like(kept.updates, std) if std else kept.updates
        return kept._replace(clients=0 * kept.clients, updates=updates)

    return replace(
        run,
        plan=replace(plan, trust=trust, clients=(client,), schedule=None, cover=()),
        holdings=run.holdings.only(site),
        rounds=list(map(seen, run.rounds)),
        exhibits=[
            Exhibit(seen(kept), draws * np.array([[0], [1]])) for kept, draws in run.exhibits
        ],
    )
