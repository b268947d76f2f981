import pytest

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.samples.class_names import read_class_names

NAMES = ["tench, Tinca tinca", "café", 'the "hen"']
QUOTED = ['"tench, Tinca tinca"', "café", '"the ""hen"""']


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_class_names(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \r\r\n"])
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    assert read(tmp_path, "c.txt", newline.join([*NAMES, "", ""]), encoding) == NAMES


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250", "mac-roman"])
def test_a_code_page_is_not_guessed(tmp_path, encoding):
    with pytest.raises(NormfoldError, match=r"Line 201 of .*c\.csv.* save the file as UTF-8"):
        read(tmp_path, "c.csv", "tea\r\n" * 200 + "café\r\n", encoding)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("c.txt", "{0}\n{1}\n{2}"),
        ("c.csv", "{0}\n{1}\n{2}\n"),
        ("c.csv", "Class name\n{0}\n{1}\n{2}\n"),
        ("c.csv", "{0},,\n{1},,\n{2},,\n,,\n"),
        ("c.csv", "{0},{1},{2}\n"),
        ("c.csv", "index,name\n0,{0}\n1,{1}\n2,{2}\n"),
        ("c.csv", "sep=;\nMy classes;;\nlabel;id;note\n{2};3;x\n{0};1;y\n{1};2;z\n"),
        ("c.csv", "no,animal\n0,{0}\n1,{1}\n2,{2}\n"),
        ("c.csv", "class,name\nn01,{0}\nn02,{1}\nn03,{2}\n"),
        ("c.csv", "name,note\n{0},\n{1},rare\n{2},\n"),
        ("c.tsv", "My classes\n\n0\t{0}\n1\t{1}\n2\t{2}\n"),
        ("c.txt", "0\t{0}\n1\t{1}\n2\t{2}\n"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, name, layout):
    assert read(tmp_path, name, layout.format(*QUOTED)) == NAMES


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("c.txt", "a, b\nc, d\ne, f, g\n", ["a, b", "c, d", "e, f, g"]),
        ("c.csv", "a, b\nc, d\ne, f, g\n", ["a, b", "c, d", "e, f, g"]),
        ("c.csv", "name\na, b\nc\nd\ne\n", ["a, b", "c", "d", "e"]),
        ("c.csv", 'a\n"b\nc"\nlabel\n', ["a", "b c", "label"]),
        ("c.csv", "stop\n20\n30\n", ["stop", "20", "30"]),
        ("c.txt", "cafe\u0301\nbig\xa0dog\n", ["café", "big dog"]),
        ("c.txt", "0, a, b\n1, c\n", ["a, b", "c"]),
        ("c.txt", "0 cat\n1 big dog\n", ["cat", "big dog"]),
        ("c.txt", "20 mph\n30 mph\n", ["20 mph", "30 mph"]),
        ("c.txt", "0\n1\n2\n", ["0", "1", "2"]),
        ("c.txt", "label\nbox\n", ["label", "box"]),
        ("c.txt", "猫\n犬\n", ["猫", "犬"]),
        ("c.txt", "1 dog\n0 cat\n2 4x4\n", ["cat", "dog", "4x4"]),
        ("c.txt", "2. dog\n1. cat\n", ["cat", "dog"]),
        ("c.txt", "dog,1\ncat,0\n", ["cat", "dog"]),
        ("c.txt", "Class 1\nClass 2\n", ["Class 1", "Class 2"]),
        ("c.txt", "1 star\n2 stars\n3 stars\n", ["1 star", "2 stars", "3 stars"]),
        ("c.txt", "[PAD]\na\n[UNK]\n", ["[PAD]", "a", "[UNK]"]),
        ("c.txt", "n01440764\ttench, Tinca\nn01443537\tfish\n", ["tench, Tinca", "fish"]),
        ("c.txt", "n01440764 tench, Tinca\nn01443537 fish\n", ["tench, Tinca", "fish"]),
        ("c.txt", "n02119789 2 fox\nn02100735 1 setter\n", ["setter", "fox"]),
        ("c.txt", "n01440764\nn01443537\n", ["n01440764", "n01443537"]),
        ("c.txt", "{1: \"hen's\",\n 0: 'tench, Tinca'}", ["tench, Tinca", "hen's"]),
        ("c.py", "NAMES = ['cat',\n 'dog']\n", ["cat", "dog"]),
        ("c.csv", ",class_id,name\n0,2,ant\n1,1,mouse\n2,0,zebra\n", ["zebra", "mouse", "ant"]),
        ("c.csv", "index,label,name\n0,1,dog\n1,0,cat\n", ["cat", "dog"]),
        ("c.csv", "Unnamed: 0,nr,name\n0,1,dog\n1,0,cat\n", ["cat", "dog"]),
        ("c.csv", ",name\n0,cat\n1,dog\n", ["cat", "dog"]),
        ("c.csv", ",0\n0,cat\n1,dog\n", ["cat", "dog"]),
        ("c.csv", "count,id,name\n1,1,dog\n2,0,cat\n", ["cat", "dog"]),
        ("c.json", '["cat", "dog"]', ["cat", "dog"]),
        ("c.json", '{"dog": 1, "cat": 0}', ["cat", "dog"]),
        ("c.json", '{"0": ["n01", "cat"], "1": ["n02", "dog"]}', ["cat", "dog"]),
        ("config.json", '{"depth": 3, "id2label": {"1": "dog", "0": "cat"}}', ["cat", "dog"]),
    ],
)
def test_other_layouts(tmp_path, name, text, names):
    assert read(tmp_path, name, text) == names


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.txt", "", "is empty"),
        ("c.txt", " \n\n", "no class names"),
        ("c.txt", "cat\ndog\0\n", "damaged"),
        ("c.xlsx", "PK\3\4", "save the names as CSV"),
        ("c.csv", "index,name\n", "no class names"),
        ("c.csv", "index,name\n0,\n1,\n", "no class names"),
        ("c.json", '{"cat": 0, "dog": 0}', "no class 1"),
        ("c.csv", "0,cat\n2,dog\n", "no class 1"),
        ("c.csv", "0,cat\n1,\n2,dog\n", "Class 1 .* has no name"),
        ("c.csv", "chat,cat\nchien,dog\n", "which column"),
        ("c.json", '["cat",\n]', "not valid JSON"),
        ("c.csv", "0,1,dog\n1,0,cat\n", "two orders"),
        ("c.csv", ",name\n1,dog\n0,cat\n", "two orders"),
        ("c.csv", "id,name\n2,hen\n,dog\n0,cat\n", "no class 1"),
        ("c.csv", "id,name\n0,tench, Tinca\n1,cat\n", "quote commas"),
        ("c.txt", "0 cat\n2 dog\n", "no class 1"),
        ("c.txt", "id name\n0 cat\n1 dog\n", "but not 'id name'"),
        ("c.txt", "{0: 'cat', 1: print('dog')}", "not valid JSON or Python"),
        ("c.json", '[["cat", 1], ["dog", 0]]', "neither a list"),
        ("c.json", '{"a": "b"}', "neither a list"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, name, text, cause):
    with pytest.raises(NormfoldError, match=cause):
        read(tmp_path, name, text)
