"""A study that starts from the model of an earlier run. That run's encoding and budget come with it."""

from dataclasses import replace

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.encoding import facts_behind
from fldp_audit.models import BUILT_IN
from fldp_audit.privacy.plan import Earlier
from fldp_audit.privacy.units import UNITS
from fldp_audit.schema import Classification, Schema, Survival
from fldp_audit.store.shared import SharedFolder
from fldp_audit.study import PrivacyOptions, Study, name_key


class Continuation:
    def __init__(self, folder: str) -> None:
        self.shared, self._folder = SharedFolder(folder), folder
        self._schema, self._encoding = self.shared.manifest.schema, self.shared.encoding

    def study(self, asked: Study) -> Study:
        """With the task, the model and the reading of the columns, which must stay as they were."""
        task, about = self._schema.task, self.shared.manifest.description
        inherited = {
            "task": task.type,
            "label": task.label,
            "encoder": about.options.get("encoder"),
        }
        inherited["model"] = about.model if about.model in BUILT_IN else None
        if isinstance(task, Classification):
            inherited["classes"] = task.class_names
        elif isinstance(task, Survival):
            inherited["event"] = task.event
        if not (inherited["model"] or asked.model.model):
            raise Refusal(
                f"The run in {self._folder} used the model {about.model!r}. Give it with --model."
            )
        if not self._encoding.columns:
            return Study.of(None, inherited | {"label": None} | asked.given)
        codes = {name_key(code.name): code for code in self._encoding.columns}
        others = {
            name: facts for name, facts in asked.data.columns.items() if name_key(name) not in codes
        }
        columns = {code.name: facts_behind(code) for code in codes.values()}
        reading = {
            "columns": columns | others,
            "keep": tuple(dict.fromkeys((*asked.data.keep, *columns))),
        }
        return Study.of(None, inherited | asked.given | reading)

    def schema(self, agreed: Schema, dataset: Dataset) -> Schema:
        encoding, task = self._encoding, self._schema.task
        if unshared := sorted(dataset.columns.keys() ^ {code.name for code in encoding.columns}):
            raise Refusal(
                f"Only one of the two runs has the column {unshared[0]!r}. The model needs the same"
                " ones, spelled alike."
            )
        if agreed.record_shape != self._schema.record_shape:
            raise Refusal(
                f"The records have shape {agreed.record_shape}, and in {self._folder}"
                f" {self._schema.record_shape}."
            )
        has_same_classes = getattr(agreed.task, "classes", ()) == getattr(task, "classes", ())
        if agreed.task.type != task.type or not has_same_classes:
            raise Refusal(
                f"The run in {self._folder} predicts {task.describe()}, and this one must too."
            )
        if self._schema.holds_bytes not in (None, agreed.holds_bytes):
            raise Refusal("Only one of the two runs has images of bytes.")
        return replace(
            agreed,
            columns=encoding.columns,
            label=encoding.label,
            encoder=encoding.encoder,
            scaling=encoding.scaling,
            is_encoded=True,
        )

    def _refuse_stronger_observers(self, privacy: PrivacyOptions) -> None:
        """The earlier guarantee holds only against those whom it was planned against."""
        trust = self.shared.manifest.plan.trust
        if trust.trusted and privacy.trust != "central":
            raise Refusal(
                f"The run in {self._folder} trusted the server, so this one needs --trust central too."
            )
        if trust.pools_noise and privacy.trust == "local":
            raise Refusal(
                f"The run in {self._folder} relied on secure aggregation, so this one needs"
                " --trust distributed or central."
            )
        if trust.pools_noise and privacy.colluders > trust.colluders:
            raise Refusal(
                f"The run in {self._folder} holds for --colluders {trust.colluders}, so this one"
                " cannot claim more."
            )

    def cost(self, study: Study, schema: Schema) -> Earlier:
        """Guarantee: it covers a unit whichever client held it in the earlier run, trained on or not."""
        ledger, about = self.shared.final_ledger(), self.shared.manifest.description
        before = self.shared.manifest.plan.earlier
        is_public = self._schema.public_data and (before is None or before.is_public)
        if (is_public and not schema.public_data) or not study.privacy.makes_claim:
            return Earlier(about.run_id, mu=0.0, delta=0.0, is_public=is_public)
        if ledger.selection:
            raise Refusal(
                f"The run in {self._folder} was picked by private selection, and has no guarantee"
                " against the sites."
            )
        earlier = (
            Earlier(about.run_id, *ledger.as_gaussian(), is_public) if ledger.is_private else None
        )
        audit = self.shared.standing_audit()
        if earlier is None or (audit and audit.problems) or about.first_format == 1:
            cause = (
                "has no guarantee"
                if earlier is None
                else "has a guarantee that cannot be relied on"
            )
            raise Refusal(
                f"The run in {self._folder} {cause}, and so no model that starts from it has one."
            )
        self._refuse_stronger_observers(study.privacy)
        owner = "client_column" if UNITS[schema.unit].is_whole_site else "person_column"
        is_alike = name_key(about.options.get(owner, "")) == name_key(
            getattr(study.data, owner) or ""
        )
        if UNITS[schema.unit].is_whole_site:
            is_alike &= schema.clients_are_sites and self._schema.clients_are_sites
            is_alike &= len(schema.clients) == len(self._schema.clients)
        if schema.unit != ledger.unit or not (is_alike or schema.unit == "record"):
            raise Refusal(
                f"The two runs do not protect the same units, so their budgets cannot be added. The"
                f" one in {self._folder} protects {UNITS[ledger.unit].plural}."
            )
        return earlier
