import pytest

from pixrelay.errors import StartupError
from pixrelay.model.labels import read_labels

NAMES = ("cat", "tench, Tinca tinca", "café")


def read(tmp_path, suffix, text, encoding="utf-8"):
    (path := tmp_path / f"labels.{suffix}").write_bytes(text.encode(encoding))
    return read_labels(path)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "cat\ntench, Tinca tinca\ncafé\n\n"),
        ("txt", " cat \r\ntench, Tinca tinca\r\ncafé"),
        ("txt", "2 café\n\n0 cat\n1: tench, Tinca tinca"),
        ("txt", "n02123045 cat\nn01440764 tench, Tinca tinca\nn07920052 café"),
        ("txt", "{0: 'cat',\n 1: 'tench, Tinca tinca',\n 2: 'café'}"),
        ("txt", "café 2\ncat 0\ntench, Tinca tinca 1"),
        ("txt", "name,index\ncafé,2\ncat,0\ntench, Tinca tinca,1"),
        ("txt", "café: 2\ncat = 0\n'tench, Tinca tinca'\t1"),
        ("txt", "My classes\n\n0. cat\n1) tench, Tinca tinca\n2 - café"),
        ("txt", "0: 'cat',\n1: 'tench, Tinca tinca',\n2: 'café',"),
        ("txt", "# My classes\n\ncat\n// a fish\ntench, Tinca tinca\ncafé\n# the end"),
        ("txt", "Class names\ncat\ntench, Tinca tinca\ncafé"),
        ("txt", "What the model knows:\n* cat\n* tench, Tinca tinca\n* café"),
        ("txt", "- cat\n- tench, Tinca tinca\n- café"),
        ("txt", "'cat',\n\"tench, Tinca tinca\",\n'café'"),
        ("txt", 'cat\n"tench, Tinca tinca"\ncafé'),
        ("txt", "cat,\ntench, Tinca tinca,\ncafé,"),
        ("txt", 'cat, "tench, Tinca tinca", café,\n'),
        ("txt", "cat; tench, Tinca tinca; café"),
        ("txt", "'cat', 'tench, Tinca tinca', 'café'"),
        ("txt", "[cat, 'tench, Tinca tinca', café]"),
        ("txt", "# From training\nclasses = ('cat', 'tench, Tinca tinca',\n  'café')"),
        ("txt", "nc: 3\nnames: [cat, 'tench, Tinca tinca', café]"),
        ("yaml", "---\n- cat  # a pet\n- tench, Tinca tinca\n- 'café'"),
        ("yaml", "2: café\n0: cat\n1: tench, Tinca tinca"),
        ("yml", "café: 2\ncat: 0\ntench, Tinca tinca: 1"),
        ("yaml", "path: ../pets\nnames:\n  0: cat\n  1: tench, Tinca tinca\n  2: café\nnc: 3"),
        ("yaml", "cat\ntench, Tinca tinca\ncafé"),
        ("json", '{"classes": ["cat", "tench, Tinca tinca", "café"]}'),
        ("csv", 'cat,"tench, Tinca tinca",café'),
        ("csv", '# Exported today\ncat\n"tench, Tinca tinca"\ncafé'),
        ("json", '["cat", "tench, Tinca tinca", "caf\\u00e9",]'),
        ("json", '{"2": "café", "0": "cat", "1": "tench, Tinca tinca"}'),
        ("json", '{"café": 2, "cat": 0, "tench, Tinca tinca": 1}'),
        ("json", '{"0": ["n1", "cat"], "1": ["n2", "tench, Tinca tinca"], "2": ["n3", "café"]}'),
        ("json", '{"x": 1, "id2label": {"0": "cat", "1": "tench, Tinca tinca", "2": "café"}}'),
        ("csv", 'cat\n"tench, Tinca tinca"\ncafé'),
        ("csv", 'Label\ncat\n"tench, Tinca tinca"\ncafé'),
        ("csv", '"1","tench, Tinca tinca"\n"0","cat"\n"2","café"'),
        ("csv", "sep=;\nMy classes;\n;\nname;id\ncafé;2\n;\ncat;0\ntench, Tinca tinca;1\n"),
        ("csv", 'index,mid,display_name\n0,/m/a,cat\n1,/m/b,"tench, Tinca tinca"\n2,/m/c,café'),
        ("csv", ',name\n0,cat\n1,"tench, Tinca tinca"\n2,café'),
        ("csv", ',label,name\n0,2,café\n1,0,cat\n2,1,"tench, Tinca tinca"'),
        ("txt", '"2": "café",\n"0": "cat",\n"1": "tench, Tinca tinca"'),
        ("txt", "[2] café\n[0] cat\n[1] tench, Tinca tinca"),
        ("txt", "café -> 2\ncat -> 0\ntench, Tinca tinca => 1"),
        ("json", '[["2", "café"], ["0", "cat"], ["1", "tench, Tinca tinca"]]'),
        ("txt", "[['café', 2], ['cat', 0], ['tench, Tinca tinca', 1]]"),
        ("yaml", "classes: [café]\nclass_to_idx: {café: 2, cat: 0, 'tench, Tinca tinca': 1}"),
        ("txt", "Class 2: café\nClass 0: cat\nClass 1: tench, Tinca tinca"),
        ("txt", "LABEL_2 = café\nLABEL_0 = cat\nLABEL_1 = tench, Tinca tinca"),
        ("txt", "café (2)\ncat (0)\ntench, Tinca tinca (1)"),
        ("txt", "(2) café\n(0) cat\n(1) tench, Tinca tinca"),
        ("tsv", "0\tcat\n1\ttench, Tinca tinca\n2\tcafé"),
    ],
)
def test_the_forms_that_people_keep(tmp_path, suffix, text):
    assert read(tmp_path, suffix, text) == NAMES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_encodings(tmp_path, encoding):
    assert read(tmp_path, "txt", "\n".join(NAMES), encoding) == NAMES


@pytest.mark.parametrize(
    ("suffix", "text", "names"),
    [
        ("txt", "1\n0\n007", ("1", "0", "007")),
        ("txt", "30 km/h\n20 km/h", ("30 km/h", "20 km/h")),
        ("json", '{"0": 0, "1": 1, "10": 2, "2": 3}', ("0", "1", "10", "2")),
        ("csv", "index,name\n0,7\n1,3", ("7", "3")),
        ("csv", "7\n3", ("7", "3")),
        ("txt", "0: dog\n1: dog\n2: cat", ("dog", "dog", "cat")),
        ("txt", "0 N/A\n1 cat\n2 N/A", ("N/A", "cat", "N/A")),
        ("yaml", "class_to_idx: {'1': 0, '2': 1, '0': 2}", ("1", "2", "0")),
        ("json", '{"id2label": {"0": 1, "1": 2, "2": 0}}', ("1", "2", "0")),
        ("yaml", "0: 7\n1: 3", ("7", "3")),
        ("txt", '"tench, Tinca tinca"', ("tench, Tinca tinca",)),
        ("txt", "hot dog, not hot dog", ("hot dog", "not hot dog")),
        ("txt", "0,1,2", ("0", "1", "2")),
        ("yaml", "- no\n- 007\n- 1.10\n- null", ("no", "007", "1.10", "null")),
    ],
)
def test_names_that_are_numbers(tmp_path, suffix, text, names):
    assert read(tmp_path, suffix, text) == names


@pytest.mark.parametrize(
    "names",
    [
        ("Boeing 737", "Airbus 320"),
        ("grade 0", "grade 1", "grade 2"),
        ("0 fingers", "1 finger", "2 fingers"),
        ("1 euro", "2 euro"),
        ("finger 0", "finger 1", "hand 2"),
        ("healthy", "Type 1", "Type 2"),
        ("Apple 1", "Apple 2", "Pear 2"),
        ("other", "1 euro", "2 euro"),
        ("cat (120)", "dog (95)"),
        ("class 0", "class 1"),
        ("class 0 tear", "class 1 tear"),
        ("finger 1", "finger 0"),
        ("0_cat", "1_dog"),
        ("0.5 mm", "1.0 mm"),
        ("0-9", "1-5"),
        ("#", "#1", "#ff0000", "C#"),
        (",", '"', "'", "-", ":", "a"),
        ("name", "date", "label"),
        ("[PAD]", "[UNK]"),
        ("- minus", "plus"),
        ("hot dog",),
    ],
    ids=str,
)
def test_names_that_look_like_something_else(tmp_path, names):
    assert read(tmp_path, "txt", "\n".join(names)) == names


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("txt", " \n", "the file is empty"),
        ("txt", "cat\n\ndog", "line 2 is empty"),
        ("txt", "1 cat\n2 dog", "there is no label 0"),
        ("txt", "0 cat\n1 dog\n3 eel", "there is no label 2"),
        ("json", '{"0": "cat", "0": "dog"}', "'0' is set twice"),
        ("json", '["cat", null]', "label 1: expected a name"),
        ("json", '["cat", "dog"', "not valid JSON"),
        ("csv", "cat\n\ndog", "a row is empty"),
        ("txt", "# Pets\n\ncat\n\ndog", "line 4 is empty"),
        ("txt", "My pets\n\ncat\ndog", "start a title with '# '"),
        ("txt", "# Nothing yet", "only comments"),
        ("txt", "cat 1\ndog 2", "there is no label 0"),
        ("txt", "cat,0\ndog,1\neel,1", "there is no label 2"),
        ("txt", "Class 1: cat\nClass 2: dog", "there is no label 0"),
        ("txt", "cat (1)\ndog (2)", "there is no label 0"),
        ("txt", "Klasse 1: Katze\nKlasse 0: Hund", "may be indexes"),
        ("txt", "2 eel\n0 cat\ndog\n3 fox", "may be indexes"),
        ("txt", "tench, Tinca tinca", "one name or several"),
        ("txt", "0 1\n1 2\n2 0", "either side"),
        ("yaml", "'1': 0\n'2': 1\n'0': 2", "either side"),
        ("txt", "cat,,dog", "name 2 of the line is empty"),
        ("pbtxt", "item {\n  id: 1\n  name: 'cat'\n}", "TensorFlow's label map"),
        ("yaml", "0: cat\n0: dog", "'0' is set twice"),
        ("yaml", "- cat\n-\n- dog", "label 1: expected a name"),
        ("yaml", "names: [cat, dog", "not valid YAML"),
        ("yaml", "train: images\nnc: 2", "expected a list of names"),
        ("csv", "Exported today\nname\ncat", "row 2 may be a header"),
        ("csv", "index,name\n0,\n1,", "no column of names"),
        ("csv", "id,target,name\n0,1,dog\n1,0,cat", "two columns could hold the indexes"),
        ("csv", "cat,chat\ndog,chien", "can't tell which columns"),
        ("csv", "Nummer,Klasse\n0,cat\n1,dog", "can't tell which columns"),
        ("csv", "index,name\n0,cat\n1,dog\nTotal,2", "can't tell which columns"),
        ("csv", "index,name\n0,tench, Tinca tinca", "put quotes around"),
    ],
)
def test_doubt_is_an_error(tmp_path, suffix, text, message):
    with pytest.raises(StartupError, match=f"labels.{suffix}: .*{message}"):
        read(tmp_path, suffix, text)


def test_a_semicolon_in_a_single_column(tmp_path):
    assert read(tmp_path, "csv", "name\ncat;\ndog\neel") == ("cat;", "dog", "eel")


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    with pytest.raises(StartupError, match="save it as UTF-8"):
        read(tmp_path, "txt", "café\nthé", "cp1252")


def test_numbers_in_lines_of_different_forms_belong_to_the_names(tmp_path):
    names = "Type 2 diabetes", "Stage 1 cancer", "healthy"
    assert read(tmp_path, "txt", "\n".join(names)) == names
