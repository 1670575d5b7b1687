"""An attack of one's own: a model is surer of the records that it trained on."""

import torch

from fldp_audit.attacks import MembershipAttack


class EntropyAttack(MembershipAttack):
    name = "entropy"
    observers = ("public",)

    def scores(self, view, knowledge):
        logits = knowledge.trainer.predict(view.final[None], knowledge.features)[0]
        return -torch.distributions.Categorical(logits=logits).entropy().cpu().numpy()
