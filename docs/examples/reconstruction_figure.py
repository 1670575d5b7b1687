"""Draws the README's picture: python docs/examples/reconstruction_figure.py reconstruction.png"""

import sys
import tempfile
from pathlib import Path

import fldp_audit
from fldp_audit.findings import ReconstructionFinding
from fldp_audit.findings.figures import side_by_side

with tempfile.TemporaryDirectory() as folder:
    run = fldp_audit.train(
        data="digits",
        model="mlp",
        clients=3,
        epsilon=3,
        batch_size=12,
        local_steps=1,
        out=Path(folder, "run"),
    )
    audit = fldp_audit.audit(run.folder, attack="reconstruction", observer="server")
(found,) = audit.of_family(ReconstructionFinding)
names = "Original", "Without privacy", "At ε = 3"
images = [
    {name: e.image or "" for name, e in zip(names, found.versions(each).values(), strict=True)}
    for each in found.examples
]
Path(sys.argv[1]).write_bytes(side_by_side(images, "").png)
print(f"Of {found.trials} images, {found.without_privacy:.0%} came back without privacy.")
print(f"With privacy, {found.success:.0%} did.")
