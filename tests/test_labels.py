"""How labels are matched to classes, and lists of either are read."""

import math

import numpy as np
import pytest
import torch
from helpers import small_model, toy_data, write_images
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import acclimate
from acclimate import Adaptable, Data, InputError, Preprocessing
from acclimate.data.class_tables import read_classes
from acclimate.data.labels import numerals
from acclimate.data.loading import load_images
from acclimate.data.text import read_text, write_table
from acclimate.support.readings import Reading
from acclimate.tasks import task_for

NAN = math.nan
PETS = ("cat", "dog", "emu")
TWELVE = numerals(12)
AS_TEXT = tuple(sorted(TWELVE))
FILES = ["a.png", "b.png", "c.png"]


def read(data, classes, origin=None, task="classification"):
    remembered = {"classes": Reading(name="classes", value=list(classes), origin=origin)} if origin else {}
    wanted = Preprocessing(size=4, channels=1)
    return load_images(
        data, wanted, classes, labelled=None, remembered=remembered, lister=task_for(task).annotations.list_data
    )


def blank(count):
    return torch.zeros(count, 1, 4, 4)


def dataset(names, labels=None):
    labels = torch.arange(len(names)) if labels is None else torch.tensor(labels)
    made = TensorDataset(blank(len(labels)), labels)
    made.classes = list(names)
    return made


def folders(root, names):
    return write_images(root, [f"{name}/x.png" for name in names])


def by_folder(images):
    return {item.partition("/")[0]: label for item, label in zip(images.items, images.labels.tolist(), strict=True)}


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    folder = write_images(tmp_path_factory.mktemp("listed"), FILES)

    def read_list(text, classes, task="classification", origin="given"):
        (folder / "list.csv").write_text(text, "utf-8")
        return read(Data(folder, labels=folder / "list.csv"), classes, classes and origin, task)

    read_list.folder = folder
    return read_list


def assert_labels(images, expected):
    torch.testing.assert_close(images.labels.float(), torch.tensor(expected).float(), equal_nan=True)


# The order of outputs without names


def test_more_than_ten_numbered_classes_need_an_order(tmp_path):
    place = folders(tmp_path / "all", TWELVE)
    for data in (place, folders(tmp_path / "some", ["3", "5"]), dataset(AS_TEXT)):
        with pytest.raises(InputError, match=r"by number \(0, 1, 2.*ImageFolder.*\(0, 1, 10.*--classes"):
            read(data, TWELVE)
    assert by_folder(read(place, TWELVE, "given"))["10"] == 10
    assert by_folder(read(place, AS_TEXT, "given"))["10"] == 2
    assert read(dataset(AS_TEXT), AS_TEXT, "given").labels.tolist() == list(range(12))


def test_saving_gives_a_networks_outputs_no_names(tmp_path):
    place = folders(tmp_path / "in", TWELVE)
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 12))
    model = Adaptable(net, example=blank(2))
    model.save(tmp_path / "model")
    for nameless in (model, acclimate.load(tmp_path / "model", net)):
        with pytest.raises(InputError, match="ImageFolder"):
            acclimate.evaluate(nameless, place)


def test_numbered_classes_with_one_order_just_work(tmp_path, listed):
    assert by_folder(read(folders(tmp_path / "padded", ["02", "10"]), TWELVE)) == {"02": 2, "10": 10}
    assert by_folder(read(folders(tmp_path / "ten", ["3", "9"]), numerals(10))) == {"3": 3, "9": 9}
    assert read(dataset(TWELVE), TWELVE).labels.tolist() == list(range(12))
    assert read((blank(2), np.array([2, 10])), TWELVE).labels.tolist() == [2, 10]
    assert listed("a.png,2\nb.png,10", TWELVE, origin=None).labels.tolist() == [2, 10, -1]


def test_a_dataset_that_lacks_a_class_does_not_shift_the_others():
    with pytest.raises(InputError, match=r"numbers 2 classes.*3 outputs.*--classes"):
        read(dataset(["cat", "emu"]), numerals(3))


def test_a_profile_remembers_the_order_of_the_classes(tmp_path):
    model = small_model()
    source = TensorDataset(*toy_data())
    source.classes = ["emu", "cat", "dog"]
    acclimate.profile(model, source)
    assert model.readings["class order"].value == ["emu", "cat", "dog"]
    assert list(acclimate.evaluate(model, folders(tmp_path, ["dog"])).per_class) == ["2"]


def test_a_trained_model_knows_its_numbered_classes(tmp_path):
    place = folders(tmp_path / "in", TWELVE)
    acclimate.train(place, "digit-4", steps=1).save(tmp_path / "model")
    assert tuple(acclimate.evaluate(acclimate.load(tmp_path / "model"), place).per_class) == TWELVE


@pytest.mark.parametrize("names", [AS_TEXT, tuple("lkjihgfedcba")])
def test_training_keeps_what_a_network_without_names_has_learnt(names):
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 12))
    net[1].weight.data = 10 * torch.eye(12, 16)
    outputs = torch.arange(96) % 12
    images = torch.eye(16)[outputs].view(-1, 1, 4, 4)
    data = images, np.array(names)[outputs]
    model = acclimate.train(data, Adaptable(net, example=images), steps=1)
    assert model.classes == (TWELVE if names == AS_TEXT else tuple(sorted(names)))
    assert acclimate.evaluate(model, data).accuracy == 1


# Names and positions


def test_folders_may_be_named_by_position(tmp_path):
    images = read(folders(tmp_path / "a", ["0", "2"]), PETS, "given")
    assert by_folder(images) == {"0": 0, "2": 2}
    assert images.readings["labels"].value == "names that are positions"
    for names in (["1", "2", "3"], ["cat", "1"]):
        with pytest.raises(InputError, match="unknown class"):
            read(folders(tmp_path / names[0], names), PETS, "given")


@pytest.mark.parametrize(
    ("text", "origin", "expected"),
    [
        ("a.png,1\nb.png,2\nc.png,other", "given", [0, 1, 2]),
        ("a.png,0\nb.png,1\nc.png,2", "given", [0, 1, 2]),
        ("a.png,1\nb.png,2", "declared", [0, 1, -1]),
        ("file,class name\na.png,1\nb.png,2", "given", [0, 1, -1]),
        ("file,class_index\na.png,1\nb.png,2", "given", [1, 2, -1]),
        ("item,label,sample\na.png,1,varied seed 0\nb.png,2,varied seed 0", "given", [0, 1, -1]),
    ],
)
def test_a_number_beside_a_class_of_that_name(listed, text, origin, expected):
    assert listed(text, ("1", "2", "other"), origin=origin).labels.tolist() == expected


def test_a_number_that_may_be_a_name_or_a_position_is_refused(listed):
    with pytest.raises(InputError, match=r"label 1 could be the class named '1', or .*position, '2'.*'class index'"):
        listed("a.png,1\nb.png,2", ("1", "2", "other"))
    with pytest.raises(InputError, match=r"label 2 could be the class named '2', or .*position, '10'"):
        read((blank(12), torch.arange(12)), AS_TEXT, "given")
    assert read((blank(12), torch.eye(12)), AS_TEXT, "given").labels.tolist() == list(range(12))


def test_wordnet_ids_find_imagenets_classes(tmp_path):
    info = pytest.importorskip("timm").data.ImageNetInfo()
    categories = pytest.importorskip("torchvision").models.ResNet18_Weights.DEFAULT.meta["categories"]
    place = folders(tmp_path / "a", ["n01440764", "n02012849", "n03126707"])  # the tench, and both cranes
    for classes in (categories, info.label_descriptions(), numerals(1000)):
        assert read(place, classes).labels.tolist() == [0, 134, 517]
    some = folders(tmp_path / "b", ["n01440764", "n03028079"])
    assert read(some, ["church", "cat", "tench"]).labels.tolist() == [2, 0]
    assert read(some, categories[::-1]).labels.tolist() == [999, 999 - 497]
    with pytest.raises(InputError, match="unknown class 'n02012849', 'n03126707'"):
        read(place, ["tench", "crane"])


def test_train_asks_about_names_that_may_be_no_class_or_the_same(listed, tmp_path):
    with pytest.raises(InputError, match="'NA' could be a class, or an image without a label"):
        listed("a.png,cat\nb.png,dog\nc.png,NA", None)
    assert listed("file,class name\na.png,EU\nb.png,AS\nc.png,NA", None).classes == ("AS", "EU", "NA")
    assert read(folders(tmp_path, ["EU", "AS", "NA"]), None).classes == ("AS", "EU", "NA")
    with pytest.raises(InputError, match="'Big cat', 'big_cat' could be one class, or several"):
        acclimate.train((blank(3), np.array(["Big cat", "big_cat", "dog"])), "digit-4", steps=1)
    with pytest.raises(InputError, match="unknown class 'A-'"):
        listed("a.png,A-", ("A", "B"))


# Lists


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("filename, emu, cat, dog\na.png, 0, 1, 0\nb.png, 1, 0, 0\nc.png, 0, 0, 0", PETS, [0, 2, -1]),
        ("file;Unlabeled;dog;cat;note\na.png;0;TRUE;0;x\nb.png;1;0;0;y\nc.png;0;0;1,0;", PETS, [1, -1, 0]),
        ("file,cat,dog,checked\na.png,0,1,1\nb.png,1,0,1", PETS, [1, 0, -1]),
        ("file,w,y,z\na.png,0,0,1\nb.png,0,1,0\nc.png,1,0,0", None, [2, 1, 0]),
        ("file,label,checked\na.png,0,1\nb.png,1,0", PETS, [0, 1, -1]),
        ("file,x,y,class\na.png,0,1,emu", PETS, [2, -1, -1]),
        ("file,category,target\na.png,emu,2\nb.png,cat,0", PETS, [2, 0, -1]),
        ("a.png 2.000000000000000000e+00\nb.png 0.0", PETS, [2, 0, -1]),
        ("a.png,0,0,1\nb.png,1,0,0", PETS, [2, 0, -1]),
        ('file,label\na.png,"a, b"\nb.png,a', ("a", "a, b"), [1, 0, -1]),
        ("a.png;a,b,c\nb.png;a,b,d", ("a,b,d", "a,b,c"), [1, 0, -1]),
    ],
)
def test_the_column_of_the_class(listed, text, classes, expected):
    assert listed(text, classes).labels.tolist() == expected


@pytest.mark.parametrize(
    ("task", "text", "classes", "expected"),
    [
        ("regression", "file,w,h,note\n,mm,mm,\na.png,1,2,fine", None, [[1, 2]]),
        ("regression", "file,x,y\na.png,1,2", None, [[1, 2]]),
        ("regression", ",file,age,weight\n0,a.png,1,2\n1,b.png,3,4", None, [[1, 2], [3, 4]]),
        ("regression", "file;label\na.png;1,000\nb.png;2,5", ["0"], [[1], [2.5]]),
        ("regression", "item,sample,sample,label\na.png,varied seed 0,1,2", ["label", "sample"], [[2, 1]]),
        ("multi-label", "a.png,0;1\nb.png,1", ["0", "1"], [[1, 1], [0, 1]]),
        ("multi-label", "a.png,0;1\nb.png,1;1", ["0", "1"], [[0, 1], [1, 1]]),
        ("multi-label", "a.png,0;1\nb.png,0", ["cat", "dog"], [[1, 1], [1, 0]]),
        ("multi-label", 'a.png,"a, b;c"\nb.png,"c, a, b"\nc.png,c', ["a, b", "c"], [[1, 1], [1, 1], [0, 1]]),
        ("multi-label", 'a.png,"a, b;c"\nb.png,c', None, [[1, 1], [0, 1]]),
        ("multi-label", "a.png,cat emu\nb.png,\"['dog', 'emu']\"\nc.png,NA", PETS, [[1, 0, 1], [0, 1, 1], [NAN] * 3]),
        ("multi-label", "a.png,0 3\nb.png,7", None, [[1, 1, 0], [0, 0, 1]]),
    ],
)
def test_the_columns_of_other_tasks(listed, task, text, classes, expected):
    assert_labels(listed(text, classes, task)[: len(expected)], expected)


@pytest.mark.parametrize(
    ("task", "text", "classes", "message"),
    [
        ("classification", "file,cat,dog\na.png,1,1", PETS, "Is the task multi-label"),
        ("classification", "file,cat,dog,yak\na.png,0,0,1", PETS, "unknown class 'yak'"),
        ("classification", "file,cat,dog,emu\na.png,1,0,0\nb.png,0,0,1?", PETS, "'emu' has '1\\?' among"),
        ("classification", "file,label\nz,cat\nb,dog", PETS, "line 2: there is no image 'z'"),
        ("classification", "file,cat\na.png,1\nb.png,0", PETS, "cannot tell which column"),
        ("classification", "file,category,target\na.png,cat,0\nb.png,cat,1", PETS, "under 'category', or under"),
        ("classification", "file,label\na.png,tench, Tinca tinca", None, "line 2: 'Tinca tinca' could be a part"),
        ("regression", "file,label\na.png,2,5", ["0"], "'5' could be a part of the label"),
        ("regression", "file;label\na.png;1,000\nb.png;950", ["0"], "1,000 could be between thousands"),
        ("regression", "file;label\na.png;1.200\nb.png;2,5", ["0"], "1.200 could be between thousands"),
        ("multi-label", "a.png,0;1\nb.png,1;0", ["0", "1"], "a list of classes, or a flag for each"),
        ("multi-label", "a.png,a;b", ["a", "b", "a;b"], "one class, or several"),
        ("multi-label", "a.png,haze road\nb.png,clear road", None, "one class, or several"),
        ("multi-label", "file,cat\na.png,1", PETS, "needs a column for each"),
    ],
)
def test_lists_with_two_readings_are_refused(listed, task, text, classes, message):
    with pytest.raises(InputError, match=message):
        listed(text, classes, task)


def test_numbers_of_rows_do_not_pass_for_files(tmp_path):
    write_images(tmp_path, [f"{number}.png" for number in range(3)])
    data = Data(tmp_path, labels=tmp_path / "list.csv")
    data.labels.write_text(",image,label\n0,2,cat\n1,2,cat\n2,0,dog")
    assert read(data, PETS).labels.tolist() == [1, -1, 0]
    data.labels.write_text("0,2,cat\n1,1,cat\n2,0,dog")
    with pytest.raises(InputError, match="the heading 'file'"):
        read(data, PETS)


AWKWARD = [
    *("0", "1", "2", "01", "1.0", "-1", "+1", "1,200", "NA", "none", "true", "label", "item", "sample", "y", "x"),
    *("a, b", "a;b", "a|b", "a", "A", '"q"', "'", "=1+1", "'=1", "-x", "[x]", "x.png", "猫", "Ã©", "index"),
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(AWKWARD), min_size=3, max_size=3, unique=True), st.sampled_from(["given", "declared"]))
def test_a_sheet_reads_back_whatever_the_classes_are_called(listed, classes, origin):
    data = Data(listed.folder, labels=listed.folder / "sheet.csv")
    draw = "varied seed 0"
    rows = [[file, name, draw] for file, name in zip(FILES, classes, strict=True)]
    write_table(data.labels, ["item", "label", "sample"], rows[:2])
    assert read(data, classes, origin).labels.tolist() == [0, 1, -1]
    values = [[1, 0, 1], [0, 0, 0], [0, 1, 1]]
    rows = [[file, draw, *map(str, row)] for file, row in zip(FILES, values, strict=True)]
    write_table(data.labels, ["item", "sample", *classes], rows)
    for task in ("multi-label", "regression"):
        assert_labels(read(data, classes, origin, task), values)


NAMES = st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"]), min_size=1, max_size=6)


@settings(max_examples=100)
@given(st.lists(NAMES | st.text("äéñßøжяはい猫犬 a", min_size=1, max_size=4), min_size=1, max_size=4))
@example(["Tür", "Größe"])
def test_valid_utf8_is_read_as_utf8(listed, names):
    text = "".join(f"{row}.png,{name}\n" for row, name in enumerate(names))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (listed.folder / "any.csv").write_bytes(text.encode(encoding))
        assert read_text(listed.folder / "any.csv") == text


def test_a_legacy_encoding_is_named(tmp_path, capsys):
    (tmp_path / "list.csv").write_bytes("a.png,grün".encode("cp1252"))
    assert read_text(tmp_path / "list.csv") == "a.png,grün"
    assert "is not UTF-8, and is read as cp1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat\r\n\r\ndog\r\nemu\r\n"),
        ("a.txt", "cat, dog, emu"),
        ("a.csv", 'Class,\n"cat",\ndog,\n,\nemu,'),
        ("a.csv", "id,name\n2,emu\n0,cat\n1,dog"),
        ("a.csv", "Animals;;\n\nName;Colour;ID\ncat;red;1\ndog;red;2\nemu;blue;3"),
        ("a.csv", ",0\n0,cat\n1,dog\n2,emu"),
        ("a.csv", "name,images\ncat,30\ndog,7\nemu,12"),
        ("a.tsv", "cat\t0\nemu\t2\ndog\t1"),
        ("a.txt", "0 cat\n1 dog\n2 emu"),
        ("a.yaml", "names:\n  0: cat\n  1: 'dog'\n  2: emu"),
        ("a.txt", "n00000001 cat\nn00000002 dog\nn00000003 emu"),
        ("a.json", '["cat", "dog", "emu"]'),
        ("a.json", '{"emu": 2, "cat": 0, "dog": 1}'),
        ("a.json", '{"0": ["n00000001", "cat"], "2": ["n00000003", "emu"], "1": ["n00000002", "dog"]}'),
    ],
)
def test_class_lists_as_they_are_saved(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert tuple(read_classes(tmp_path / name)) == PETS


@pytest.mark.parametrize("names", [["tench, Tinca tinca", "hen"], ["1 euro", "2 euro"], list(AS_TEXT)])
def test_names_in_a_class_list_stay_whole(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_classes(tmp_path / "a.txt") == names


@pytest.mark.parametrize("text", ["id,name\n1,cat\n3,dog", "0,cat,red\n1,dog,blue", "cat,255,0\ndog,7,9", "\n"])
def test_unclear_class_lists_are_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match="per line"):
        read_classes(tmp_path / "a.csv")


# Loaders


def test_a_loaders_items_are_rows_of_its_data_set():
    rows = TensorDataset(blank(7), torch.arange(7))
    loaders = [
        (DataLoader(rows, 3, shuffle=True, drop_last=True), range(7)),
        (DataLoader(rows, None, shuffle=True), range(7)),
        (DataLoader(rows, 2, sampler=SubsetRandomSampler([6, 1, 4])), [1, 4, 6]),
        (DataLoader(rows, 2, sampler=WeightedRandomSampler([1, 9, 0, 1, 1, 1, 1], 3)), [0, 1, 3, 4, 5, 6]),
        (DataLoader(rows, batch_sampler=BatchSampler(RandomSampler(rows, replacement=True), 4, True)), range(7)),
        (DataLoader(rows, batch_sampler=[[5, 2], [0]]), [0, 2, 5]),
    ]
    for loader, expected in loaders:
        batches = len(loader)
        images = read(loader, numerals(7))
        assert list(map(int, images.items)) == images.labels.tolist() == list(expected)
        assert len(loader) == batches
    images = read(DataLoader(Subset(rows, [5, 2, 3]), 2, shuffle=True), numerals(7))
    assert (images.items, images.labels.tolist()) == (["0", "1", "2"], [5, 2, 3])


def test_a_shuffling_loader_keeps_each_joined_datasets_names():
    joined = ConcatDataset([dataset(["dog", "emu"]), dataset(["cat", "emu"])])
    assert read(DataLoader(joined, 3, shuffle=True), PETS).labels.tolist() == [1, 2, 0, 2]
