import pytest

from mstrain.data import Text
from mstrain.data.sources import text
from mstrain.errors import UsageError
from tests.data.helpers import assert_same_data, stored

VERSE = "où est\nla mer 🌊\n" * 5


@pytest.fixture
def verse(tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE, "utf-8")
    return tmp_path / "verse.txt"


def spelt(tokens, data):
    return ["".join(data.class_names[token] for token in window) for window in tokens]


def test_labels_are_the_next_characters_and_the_end_is_held_out(verse):
    data = Text(verse, context=5).load(0)
    assert data.class_names == tuple(sorted(set(VERSE)))
    assert "".join(spelt(data.train.inputs, data)) == VERSE[:60]
    assert "".join(spelt(data.train.labels, data)) == VERSE[1:61]
    assert "".join(spelt(data.eval.labels, data)) == VERSE[65:]


def test_a_stride_overlaps_the_training_windows_alone(verse):
    data = Text(verse, context=5, stride=2).load(0)
    assert spelt(data.train.inputs, data) == [VERSE[at : at + 5] for at in range(0, 59, 2)]
    assert len(data.eval) == 3


@pytest.mark.parametrize(("saved", "encoding"), [("utf-8-sig", "utf-8"), ("utf-16", "utf-16")])
def test_files_from_other_systems_read_the_same(verse, tmp_path, saved, encoding):
    (tmp_path / "other.txt").write_text(VERSE.replace("ù", "u\u0300"), saved, newline="\r\n")
    other = Text(tmp_path / "other.txt", 5, encoding=encoding)
    assert_same_data(other.load(0), Text(verse, 5).load(0))


def test_a_folder_larger_than_memory_streams(verse, tmp_path, request, monkeypatch):
    verse.write_text(VERSE * 20, "utf-8")
    expected = Text(verse, 5).load(0)
    (folder := tmp_path / "parts").mkdir()
    (folder / "1.txt").write_text((VERSE * 20)[:333], "utf-8")
    (folder / "2.TXT").write_text((VERSE * 20)[333:], "utf-8")
    (folder / "cover.png").write_bytes(b"\x89")
    request.getfixturevalue("little_memory")
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 100)
    assert_same_data(Text(folder, 5).load(0), expected)


def test_other_text_is_read_to_its_end(verse, tmp_path):
    data = Text(verse, context=5).load(0)
    (other := tmp_path / "other.txt").write_text("la mer est")
    assert spelt(Text("gone").read(other, stored(data)).inputs, data) == ["la me", "r est"]
    assert spelt(Text("gone").read_labelled(other, stored(data)).labels, data) == ["a mer"]
    other.write_text("la\nmer\nest bleue")
    with pytest.raises(UsageError, match=r"other\.txt:3: the character 'b'"):
        Text("gone").read(other, stored(data))
    assert "b" in Text(verse, 5, eval_path=other).load(0).class_names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "for training, has 0 characters"),
        (b"twenty characters...", "for evaluation, has 4 characters"),
        ("où".encode("cp1252"), "set `encoding`"),
        ("plain".encode("utf-16-le"), "set `encoding`"),
    ],
)
def test_mistakes_are_named(verse, content, message):
    verse.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Text(verse, 5).load(0)
