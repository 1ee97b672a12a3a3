import gzip

import pytest

from megapack.config.load import load_config
from megapack.errors import UserError
from megapack.search.lengths import read_lengths, sample_steps

CLEAN = "103\n4096\n0\n7\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        gzip.compress(CLEAN.encode()),
        b"103\r\n4096\r\n0\r\n7",
        b"103\r4096\r0\r7\r",
        b"\n  103\t\n\n4096 # the longest, caf\xe9\n0\n7\n\n",
        b'"length"\n"103"\n"4096"\n"0"\n"7"\n',
        b"n_tokens,\n103,\n4096,\n,\n0,\n7,\n",
        b"103.0\n4096.0\n0.0\n7.0\n",
        b"1.030000000000000000e+02\n4.096000000000000000e+03\n0.000000000000000000e+00\n7.000000000000000000e+00\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "step.txt").write_bytes(content)
    assert read_lengths(tmp_path / "step.txt", 4096) == [103, 4096, 0, 7]


@pytest.mark.parametrize("line", ["4,096", "4.096", "4.000", "4 096", "-3", "1.31E+05", "4k", "0,17", "length", "nan"])
def test_a_doubtful_line_is_refused_by_number(tmp_path, line):
    (tmp_path / "step.txt").write_text(f"5\n\n{line}\n6\n")
    with pytest.raises(UserError, match=r"step\.txt, line 3: .* is not a document's length"):
        read_lengths(tmp_path / "step.txt")


def test_a_first_line_is_skipped_only_if_it_is_a_heading(tmp_path):
    (tmp_path / "step.txt").write_text("NaN\n5\n")
    with pytest.raises(UserError, match="line 1"):
        read_lengths(tmp_path / "step.txt")


def test_a_document_beyond_the_context_is_refused(tmp_path):
    (tmp_path / "step.txt").write_text(CLEAN)
    with pytest.raises(UserError, match=r"line 2: a document of 4096 tokens is longer than data\.context=4095"):
        read_lengths(tmp_path / "step.txt", 4095)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "no tokens"), (b"0\n0\n", "no tokens"), (gzip.compress(b"5\n")[:-6], "cannot read")],
)
def test_a_useless_file_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "step.txt").write_bytes(content)
    with pytest.raises(UserError, match=cause) as error:
        read_lengths(tmp_path / "step.txt")
    assert "step.txt" in str(error.value)


def test_with_no_file_the_steps_are_those_of_training():
    from megapack.data.stream import open_data

    config = load_config(["train.seed=3"], "plan")
    data = open_data(config.data, config.model.vocab, 3)
    first = data.step(data.start)
    assert sample_steps(config, 2)[0] == [list(first.lengths), list(data.step(first.next_position).lengths)]
