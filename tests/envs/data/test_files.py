import gzip
import json
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.envs import InputError, read_tasks
from counterturn.envs.data import files, records
from counterturn.envs.data.table import Table, read_table

CLEAN = Table(("city", "age"), [("São Paulo, SP", "40"), ("Oslo", "")])


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'city,age\n"São Paulo, SP",40\nOslo,\n'),
        ("T.CSV", '\ufeffcity,age\r\n"São Paulo, SP",40\r\n,\r\n\r\nOslo,'),
        ("t.csv", "city;age\nSão Paulo, SP;40\nOslo;\n"),
        ("t.csv", '\n city , age,,\n"São\nPaulo, SP", 40 ,,\nOslo,,,\n'),
        ("t.csv", ',city,age\n0,"São Paulo, SP",40\n1,Oslo,\n'),
        ("t.csv", "\n" * 30 + "city|age\rSão Paulo, SP|40\rOslo|\r"),
        ("t.json", '\ufeff\n[{"city": "São Paulo, SP", "age": 40},\r\n{}, {" City": "Oslo", "AGE": null}]'),
        ("t.tsv", "city\tage\nSão Paulo, SP\t40\nOslo\t\n"),
        ("t.jsonl", '{"city": "São Paulo, SP", "age": 40.0}\n\n{"city": "Oslo"}\n'),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, content):
    assert read_table(saved(tmp_path, name, content)) == CLEAN


def test_parquet_and_a_choice_of_columns(tmp_path):
    pq.write_table(
        pa.table({"age": [40, None], "id": [1, 2], "city": ["São Paulo, SP", "Oslo"]}), tmp_path / "t.parquet"
    )
    assert read_table(tmp_path / "t.parquet", ["City", " AGE"]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "People\ncity,age\nOslo,4\n", "no title above it"),
        ("t.csv", "People,,\ncity,age,sex\nOslo,4,f\n", "no title above it"),
        ("t.csv", "People\ncity;age\nOslo;4\n", "no title above it"),
        ("t.csv", "People, by city\ncity;age\nOslo;4\n", "no title above it"),
        ("t.csv", "People,,2024\ncity,age,sex\nOslo,4,f\n", "line 2 has a value in a column with no name"),
        ("t.csv", "city,age\nOslo\n", "line 2 has 1 cells"),
        ("t.csv", 'city,age\n"Oslo,4\nLima,5\n', "not valid CSV"),
        ("t.csv", "age,Age\n1,2\n", "more than one column named"),
        ("t.csv", "city\nSão\n".encode("latin-1"), "not UTF-8"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "line 2 is not valid JSON"),
        ("t.jsonl", "[" * 100_000, "nested deeper"),
        ("t.parquet", "city,age", "as Parquet"),
        ("t.xlsx", "", "not a table"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_table_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_table(saved(tmp_path, name, content))


def test_a_comma_in_a_name_is_not_taken_for_the_separator(tmp_path):
    table = read_table(saved(tmp_path, "t.csv", "city;age (years, months, days)\nOslo;4\n"))
    assert table == Table(("city", "age (years, months, days)"), [("Oslo", "4")])


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_long_text_in_other_columns_is_not_held(tmp_path, name):
    line = "Oslo,{age},{story}" if name == "t.csv" else '{{"city": "Oslo", "age": {age}, "story": "{story}"}}'
    lines = ["city,age,story"] * (name == "t.csv") + [line.format(age=n, story=f"{n:x>8000}") for n in range(2000)]
    path = saved(tmp_path, name, "\n".join(lines))
    tracemalloc.start()
    try:
        table, peak = read_table(path, ["age", "city"]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table.rows == [(str(age), "Oslo") for age in range(2000)]
    assert peak < path.stat().st_size / 8


def test_other_columns_of_parquet_are_not_read(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"city": ["São Paulo, SP", "Oslo"], "story": ["a", "b"], "age": [40, None]}), path)
    story = pq.read_metadata(path).row_group(0).column(1)
    with path.open("r+b") as file:
        file.seek(story.dictionary_page_offset)
        file.write(b"\xff" * story.total_compressed_size)
    assert read_table(path, ["city", "age"]) == CLEAN
    with pytest.raises(InputError, match="as Parquet"):
        read_table(path)


@pytest.mark.parametrize(
    ("name", "start", "size", "message"),
    [
        ("t.csv", "city", 16 * 2**30 + 1, "over 16 GiB"),
        ("t.jsonl", "{", 16 * 2**30 + 1, "over 16 GiB"),
        ("t.json", "[", 2**30 + 1, "over 1 GiB"),
        ("t.csv", "city\n", 2**30, "line 2 is over the limit of 67,108,864 characters"),
    ],
)
def test_a_file_beyond_a_limit_is_refused_unread(tmp_path, name, start, size, message):
    os.truncate(path := saved(tmp_path, name, start), size)  # The file system stores no zeros.
    with pytest.raises(InputError, match=message):
        read_table(path)


def test_the_rows_of_all_shards_are_counted_before_any_is_read(tmp_path, monkeypatch):
    for name in "ab":
        pq.write_table(pa.table({"age": [1, 2]}), tmp_path / f"{name}.parquet")
    assert len(read_table(tmp_path).rows) == 4
    monkeypatch.setattr(records, "MOST_PARQUET_ROWS", 3)
    with pytest.raises(InputError, match="4 rows, over the limit of 3"):
        next(records.read_records(tmp_path))


def test_the_limit_on_nesting(tmp_path):
    def nested(levels):
        return saved(tmp_path, f"{levels}.jsonl", '{"a":' * levels + "1" + "}" * levels)

    assert len(read_tasks(nested(files.MOST_DEPTH))) == 1
    with pytest.raises(InputError, match="line 1 is nested deeper than the limit of 200"):
        read_tasks(nested(files.MOST_DEPTH + 1))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'question,order_id,note\n"Why,\nthen?",A1,\n'),
        ("t.csv", '\ufeff Order ID ;QUESTION;Note\r\n;;\r\nA1;"Why,\r\nthen?"; \r\n'),
        ("t.jsonl", '{}\n{"Question": "Why,\\nthen?", "orderId": "A1", "note": "", "other": null}\n'),
    ],
)
def test_a_task_has_its_fields_in_any_spelling(tmp_path, name, content):
    (task,) = read_tasks(saved(tmp_path, name, content), needs=["question"])
    assert (task["question"], task.get("order_id"), task["note"]) == ("Why,\nthen?", "A1", "")
    assert "order id" in task and "other" not in task and task.get("other", 3) == 3
    with pytest.raises(KeyError, match="no field other"):
        task["other"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\nWhy?,1\n,2\n", r"line 3 has no question\.$"),
        ("questoin,answer\nWhy?,1\n", "line 2 has no question. Did you mean questoin"),
        ("My tasks\nquestion\nWhy?\n", "no title above it"),
        ("question\n", "has no tasks"),
    ],
)
def test_a_task_without_a_needed_field_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_tasks(saved(tmp_path, "t.csv", content), needs=["question"])


def test_a_holdout_follows_the_content_and_not_the_file(tmp_path):
    def held_out(name, lines, **options):
        tasks = read_tasks(saved(tmp_path, name, "\n".join(lines)), **options)
        assert sorted(tasks.split("train", 0.3) + tasks.split("test", 0.3)) == list(range(len(tasks)))
        return {int(tasks[task]["n"]) for task in tasks.split("test", 0.3)}

    table = ["n,drink", *(f"{n},café" for n in range(1000))]
    reordered = [json.dumps({"Drink": "cafe\u0301", "n": float(n)}) for n in reversed(range(1000))]
    assert 250 < len(clean := held_out("a.csv", table)) < 350
    assert held_out("b.jsonl", reordered) == clean
    assert held_out("c.csv", [f"{line},remark" for line in table], needs=["n", "drink"]) == clean


def test_an_episode_cannot_change_a_task_and_a_saved_file_does(tmp_path):
    path = saved(tmp_path, "t.jsonl", '{"items": [1]}')
    read_tasks(path)[0]["items"].append(2)
    assert read_tasks(path) is read_tasks(str(path)) and read_tasks(path)[0] == {"items": [1]}
    assert read_tasks(saved(tmp_path, "t.jsonl", '{"items": [1, 3]}'))[0] == {"items": [1, 3]}


def test_bytes_in_parquet_stay_bytes(tmp_path):
    row = {"question": b"What is it?", "images": [{"bytes": b"\x89PNG\r\n", "path": "a.png"}]}
    pq.write_table(pa.Table.from_pylist([row]), path := tmp_path / "t.parquet")
    assert read_tasks(path)[0] == row
    assert read_table(path, ["question"]).rows == [("What is it?",)]
    with pytest.raises(InputError, match="row 1 has bytes that are not text in images"):
        read_table(path)


def test_a_map_in_parquet_is_a_dict(tmp_path):
    column = pa.array([[("bolt", 2)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"stock": column}), tmp_path / "t.parquet")
    assert read_tasks(tmp_path / "t.parquet")[0] == {"stock": {"bolt": 2}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv.gz", 'city,age\n"São Paulo, SP",40\nOslo,\n'),
        ("t.json.gz", '[{"city": "São Paulo, SP", "age": 40}, {"city": "Oslo"}]'),
    ],
)
def test_a_compressed_table_is_read(tmp_path, name, content):
    packed = gzip.compress(content.encode())
    assert read_table(saved(tmp_path, name, packed)) == CLEAN
    with pytest.raises(InputError, match="Cannot read"):
        read_table(saved(tmp_path, name, packed[:-12]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,age\nAnn,30\nBo,40\nTotal,70\n", "line 4 may be a row of totals: 'Total,70'"),
        ("name;job;pay\nAnn;cook;3,5\n;TOTAL:;3,5 €\n;;\n", "line 3 may be a row of totals"),
        ("name,age\nAnn,30\nSubtotal,30\n" + "Bo,40\n" * 30, "line 3 may be a row of totals"),
        ("Staff list,2026\nname,age\nAnn,30\n", "line 1 may be a title.*'Staff list,2026'"),
        ("Staff,2026-01-31\nname,job\nAnn,cook\n", "line 1 may be a title"),
        ("Staff list,Sales\nname,age\nAnn,30\nBo,40\n", "line 1 may be a title"),
        ("name,age\n,years\nAnn,30\nBo,40\n", "line 2 may be a row of units"),
        ("name,age,since\n,-,\nAnn,30,2020-01-31\n", "line 2 may be a row of units"),
        ("name,age\nAnn,30\nname,age\nBo,40\n", "line 3 repeats the header"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("read", [read_table, read_tasks])
def test_a_row_that_may_be_no_data_is_named(tmp_path, read, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, "t.csv", content))


@pytest.mark.parametrize(
    "content",
    [
        "country,2025,2026\nPeru,3,4\nChad,5,6\n",
        "word,german\ncat,Katze\ntotal,insgesamt\n",
        "the question,answer\nCapital of France?,Paris\n1+1?,2\n",
        "full name,age\nAnn,unknown\nBo,40\n",
        "0,1\nAnn,cook\nBo,pilot\n",
    ],
)
def test_rows_that_only_resemble_a_title_or_totals_are_read(tmp_path, content):
    assert len(read_tasks(saved(tmp_path, "t.csv", content))) == 2


@pytest.mark.parametrize("last", ["Total (2 people),,70", "TOTAL,-,70"])
def test_totals_with_a_remark_or_a_dash_are_named(tmp_path, last):
    (path := tmp_path / "staff.csv").write_text(f"name,city,age\nAnn,Oslo,30\nBo,Lima,40\n{last}\n")
    with pytest.raises(InputError, match="line 4 may be a row of totals"):
        read_table(path)
