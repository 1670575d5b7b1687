"""Training and auditing from Python. The commands are thin layers over these functions."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from fldp_audit.auditing.findings import Audit
from fldp_audit.auditing.referee import audit_folder, check_request
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data.dataset import Dataset
from fldp_audit.federation.ledger import Guarantee, Ledger
from fldp_audit.federation.plan import Plan
from fldp_audit.federation.setup import Setup, Workbench
from fldp_audit.models import BUILT_IN, Factory, build_model, get_factory
from fldp_audit.reporting import write_report
from fldp_audit.store.contents import Manifest, Outcome, model_name
from fldp_audit.store.folder import MODEL_FILE, RunFolder
from fldp_audit.study import Study, flag
from fldp_audit.training import reopen, train_into


@dataclass(frozen=True)
class Run:
    """`accuracy` is on held-out rows. `audit` is None until the run has been audited."""

    folder: Path
    accuracy: float
    guarantees: list[Guarantee]
    plan: Plan
    model: nn.Module
    audit: Audit | None = None

    @property
    def epsilon(self) -> float:
        """Of the worst-off client, against the observers who are not trusted."""
        return max(
            each.epsilon for each in self.guarantees if each.observer not in self.plan.trusted
        )


@dataclass(frozen=True)
class Preview:
    """What a study would do. `guarantees` are those of the whole plan."""

    plan: Plan
    guarantees: list[Guarantee]
    columns: dict[str, str]
    classes: list[str]
    model: str
    training_rows: int
    test_rows: int


def study_from(study: Study | str | Path | None, options: dict[str, Any]) -> Study:
    if isinstance(study, Study):
        return study.changed(**options)
    return Study.read(study, **options)


def _result(folder: RunFolder, bench: Workbench) -> Run:
    ledger, trainer = folder.read(Ledger), bench.setup.trainer(bench.codes)
    trainer.layout.load(trainer.model, folder.finished_checkpoint(ledger)[1])
    return Run(
        folder.path,
        folder.read(Outcome).accuracy,
        ledger.guarantees(),
        bench.clients.plan,
        trainer.model.eval(),
    )


def check(study: Study | str | Path | None = None, /, **options: Any) -> Preview:
    """Validate the data, the model and the plan, without training or spending any budget."""
    setup = Setup(study_from(study, options))
    plan, codes = setup.plan(), setup.blind_codes()
    check_request(setup.study, setup.dataset)
    setup.trainer(codes)
    return Preview(
        plan=plan,
        guarantees=Ledger.forecast(plan).guarantees(),
        columns={code.name: code.kind for code in codes},
        classes=setup.dataset.labels.keys,
        model=model_name(setup.study),
        training_rows=len(setup.training_rows),
        test_rows=len(setup.split.test),
    )


def train(
    study: Study | str | Path | None = None,
    /,
    *,
    out: str | Path,
    resume: bool = False,
    progress: Progress = quiet,
    **options: Any,
) -> Run:
    """Train into the new folder `out`. `study` is a `Study` or a study file, and `options` win."""
    return _result(
        *train_into(study_from(study, options), Path(out), resume=resume, progress=progress)
    )


def audit(
    folder: str | Path,
    *,
    data: Any = None,
    model: Any = None,
    progress: Progress = quiet,
    **options: Any,
) -> Audit:
    """Attack a finished run. `data` and `model` are needed if they were in memory, or have moved."""
    for name in options.keys() - set(Study.names_in("Audit")):
        raise Refusal(f"{flag(name)} is no option of an audit.")
    opened = RunFolder(folder)
    outcome, setup = opened.read(Outcome), reopen(opened, data=data, model=model)
    bench = Workbench.of(setup, opened.read(Manifest).plan, outcome.codes)
    found = audit_folder(opened, bench, Study.of(options), progress=progress)
    write_report(opened.path)  # an older one would show an outdated verdict
    return found


def run_study(
    study: Study,
    out: Path,
    *,
    resume: bool = False,
    progress: Progress = quiet,
    dataset: Dataset | None = None,
) -> Run:
    folder, bench = train_into(
        study, out, resume=resume, progress=progress, vet=check_request, dataset=dataset
    )
    if folder.has(Audit):
        found = folder.read(Audit)
    else:
        options = bench.setup.study if study.data is None else study
        found = audit_folder(folder, bench, options, cheap_baselines=True, progress=progress)
    write_report(folder.path)
    return replace(_result(folder, bench), audit=found)


def run(
    study: Study | str | Path | None = None,
    /,
    *,
    out: str | Path,
    resume: bool = False,
    progress: Progress = quiet,
    **options: Any,
) -> Run:
    """Train, audit, and write `report.html` into `out`."""
    return run_study(study_from(study, options), Path(out), resume=resume, progress=progress)


def load_model(folder: str | Path, factory: Factory | str | None = None) -> nn.Module:
    """The released model, from the shared part of a run folder. A user's own needs its `factory`."""
    opened = RunFolder(folder)
    description, outcome = opened.read(Manifest).description, opened.read(Outcome)
    if factory is None and description.model not in BUILT_IN:
        raise Refusal(f"This run used the model {description.model!r}. Pass its factory.")
    model = build_model(
        get_factory(factory or description.model), outcome.input_shape, len(description.classes), 0
    )
    try:
        model.load_state_dict(opened.read_tensors(MODEL_FILE)[0])
    except RuntimeError as problem:
        raise Refusal(f"The weights do not fit this model: {problem}") from problem
    return model.eval()
