"""Images with a CSV file of labels."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from capsbench import UserError
from capsbench.data.dataset import content_hash
from capsbench.data.folders import load_folder

from helpers import noise, write_images

CLASSES = ("café", "thé, vert")
ROWS = [(f"{number:03}", CLASSES[number % 2]) for number in range(10)]


@pytest.fixture(autouse=True)
def kaggle(isolated):
    for folder in ("train", "test"):
        write_images(f"set/{folder}", 10, "{:03}.png")
    Path("set/sample_submission.csv").write_text("id,label\n" + "".join(f"{name},café\n" for name, _ in ROWS))
    Path("set/test.csv").write_text("id\n" + "".join(f"{name}\n" for name, _ in ROWS))


def read(header, line, encoding="utf-8", newline="\n", path="set", rows=ROWS):
    lines = [line.format(name, label, n=int(name), odd=int(name) % 2, even=1 - int(name) % 2) for name, label in rows]
    Path("set/train.csv").write_bytes(newline.join([*header.splitlines(), *lines, ""]).encode(encoding))
    dataset = load_folder(Path(path), 20)
    return dataset.classes, content_hash(dataset.train, dataset.test)


@pytest.mark.parametrize(
    "saved",
    [
        ("id,label", '{},"{}"', "utf-8-sig", "\r\n"),
        ("sep=;\nBild;Klasse", "{n};{1}", "cp1252", "\r\n"),
        ("Image Id\tLabel", "{}\t{}", "utf-16", "\r\n"),
        ("My labels, 2026\n\nid;label", "{};{}"),
        ("", '{}.PNG,"{}"', "utf-8", "\r"),
        (",width,file,Class Name,,", '{n},20,C:\\pets\\train\\{}.png, "{} ",,\n,,,,,'),
        ('id,café,"thé, vert"', "{},{even}.0,{odd}.0"),
        ("id,label", '{n}.0,"{1}"', "utf-8", "\n", "set/train.csv", ROWS[::-1]),
    ],
    ids=lambda saved: saved[0],
)
def test_however_it_was_saved_it_reads_as_class_folders_do(saved):
    for name, label in ROWS:
        Path("folders", label).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"set/train/{name}.png", Path("folders", label))
    classes, _ = found = read(*saved)
    assert classes == CLASSES and found == read("id,label", '{}.png,"{}"')
    ours, theirs = (load_folder(Path(name), 20) for name in ("set", "folders"))
    assert ours.train.images[ours.train.labels == 0].sum() + ours.test.images[ours.test.labels == 0].sum() == (
        theirs.train.images[theirs.train.labels == 0].sum() + theirs.test.images[theirs.test.labels == 0].sum()
    )


def test_splits_come_from_a_second_table_or_a_column():
    Path("set/test.csv").write_text("id,label\n000,1\n001,0\n")
    by_file = read("id,label", "{},{odd}")
    Path("set/test.csv").unlink(), Path("set/train.csv").unlink()
    lines = [f"{name},{int(name) % 2},train" for name, _ in ROWS]
    Path("set/labels.csv").write_text("\n".join(["id,target,split", *lines, "000,1,test", "001,0,test"]))
    dataset = load_folder(Path("set"), 20)
    assert dataset.test.labels.tolist() == [1, 0] and by_file[1] == content_hash(dataset.train, dataset.test)


def test_a_table_outranks_folders_that_are_no_classes_and_yields_to_those_that_are():
    for folder in ("part1", "part2"):
        write_images(f"own/{folder}", 4, f"{folder}-{{}}.png")
    files = sorted(Path("own").rglob("*.png"))
    for labels, classes in (("xyxyxyxy", ("x", "y")), ("00001111", ("part1", "part2"))):
        Path("own/meta.csv").write_text("image,dx\n" + "".join(map("{0.stem},{1}\n".format, files, labels)))
        assert load_folder(Path("own"), 20).classes == classes


@pytest.mark.parametrize(
    ("header", "line", "rows", "message"),
    [
        ("id,colour,size", "{},{odd},{n}", ROWS, "several columns that may hold the class: colour, size"),
        ("id,size,label", "{},{odd},", ROWS, "labels no training images"),
        ("id,label", "x{},{odd}", ROWS, "labels no training images"),
        ("id,label", "{},{odd}", [*ROWS, ("077", "")], "'077', which is not in"),
        ("id,label", '{},"{}"', [*ROWS, ("001", "café")], "001.png is both"),
        ("id,label", '{},"{}"', [*ROWS[1:], ("000", "")], "gives '000' no label"),
    ],
)
def test_what_is_wrong_with_a_table_is_named(header, line, rows, message):
    with pytest.raises(UserError, match=message):
        read(header, line, rows=rows)


def relabelled(*names):
    return [(name, names[number % len(names)]) for number, (name, _) in enumerate(ROWS)]


@pytest.mark.parametrize("names", [("scab rust", "rust scab"), ("scab", "rust", "scab;rust"), ("['a', 'b']", "['c']")])
def test_fault_34_several_labels_in_a_cell_are_refused_by_name(names):
    with pytest.raises(UserError, match=r"several labels, .*(scab|'a')"):
        read("id,label", '{},"{}"', rows=relabelled(*names))
    assert read("id,label", "{},{}", rows=relabelled("red fox", "grey fox", "fox"))[0] == ("fox", "grey fox", "red fox")


def test_fault_34_masks_are_left_out_with_a_notice(capsys):
    for name in ("mask", "no_mask"):
        write_images(f"own/{name}/images", 5), write_images(f"own/{name}/images", 5, "{}_mask.png")
        write_images(f"own/{name}/masks", 5)
    dataset = load_folder(Path("own"), 20)
    assert len(dataset.train.labels) + len(dataset.test.labels) == 10 and "Left out 20 masks" in capsys.readouterr().err


def test_fault_37_white_ink_on_a_clear_ground_reads_as_on_black_and_blank_images_are_refused():
    for number in range(10):
        ink = Image.fromarray(noise(number))
        pictures = {
            "opaque": ink,
            "clear": Image.merge("LA", [Image.new("L", ink.size, 255), ink]),
            "blank": Image.new("LA", ink.size),
        }
        for folder, picture in pictures.items():
            Path(folder, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            picture.save(f"{folder}/{'ab'[number % 2]}/{number}.png")
    assert content_hash(load_folder(Path("clear"), 20).train) == content_hash(load_folder(Path("opaque"), 20).train)
    with pytest.raises(UserError, match="all blank"):
        load_folder(Path("blank"), 20)


def test_fault_40_the_label_column_decides_and_a_table_that_cannot_serve_is_named():
    lines = []
    for site in ("site_a", "site_b"):
        write_images(f"own/{site}", 6, f"{site}{{}}.png")
        lines += [f"{site}{number}.png,{'xy'[number % 2]},{site}" for number in range(6)]
    Path("own/labels.csv").write_text("\n".join(["filename,label,site", *lines]))
    assert load_folder(Path("own"), 20).classes == ("x", "y")
    write_images("one/images", 6)
    rows = [f"{number}.png,{number % 2}" for number in range(6)]
    spoilt = {
        "'Total', .* only lines for images": ["file,label", *rows, "Total,3"],
        "'name', .* one line of headings": ["image,class", "name,number", *rows],
        "labels.csv cannot be used": ["file", *(row[:5] for row in rows)],
    }
    for cause, table in spoilt.items():
        Path("one/labels.csv").write_text("\n".join(table))
        with pytest.raises(UserError, match=cause):
            load_folder(Path("one"), 20)


@pytest.mark.parametrize("twin", ["CAT", "cat.", "\uff43\uff41\uff54"])
def test_fault_41_near_twins_are_refused_by_name(cli, twin):
    read("id,label", "{},{}", rows=[*relabelled("cat", "dog")[:-1], ("009", twin)])
    assert repr(twin) in (err := cli("data", "set", code=1).err) and "'cat'" in err
    assert "classes    3," in cli("data", "set", "--exact-labels", "true").out


@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1251", "кошка пёс"), ("gbk", "猫 狗"), ("shift_jis", "ネコ 犬"), ("cp1251", "я ты")]
)
def test_fault_41_another_encoding_is_never_guessed(encoding, names):
    rows = relabelled(*names.split())
    assert read("id,label", "{},{}", rows=rows)[0] == tuple(sorted(names.split()))
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        read("id,label", "{},{}", encoding, rows=rows)
