import pytest
from pypdf import PdfReader

from fldp_audit import Refusal
from fldp_audit.presentation.blocks import Heading, Table
from fldp_audit.reporting.standalone import check_destination, write_document

NAME = "<b>*x*</b> #y"
BLOCKS = [Heading("An audit", 1), Table(["Column", "Share"], [[NAME, "5%"]])]


def test_users_text_stays_text_in_each_format(tmp_path):
    html, markdown, pdf = (
        write_document(tmp_path / "new" / name, NAME, iter(BLOCKS))
        for name in ("a.html", "a.md", "a.PDF")
    )
    assert html.read_text().count("&lt;b&gt;*x*&lt;/b&gt; #y") == 2
    assert r"&lt;b&gt;\*x\*&lt;/b&gt; \#y" in markdown.read_text()
    assert NAME in PdfReader(pdf).pages[0].extract_text()
    assert len(list(html.parent.iterdir())) == 3


def test_a_marked_document_is_for_its_owner_alone(tmp_path):
    path = write_document(tmp_path / "a.md", "An audit", BLOCKS, mark="Confidential")
    assert path.read_text().startswith("**Confidential**")
    assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.docx", "must end in"),
        ("folder.html", "replace the folder"),
        ("file/a.html", "is not a folder"),
        ("a" * 300 + ".html", "cannot be written"),
    ],
    ids=["suffix", "folder", "file", "long"],
)
def test_a_destination_is_refused_before_the_work(tmp_path, name, cause):
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match=cause):
        check_destination(tmp_path / name)
