"""Peak memory of reading two short columns of a million rows, with and without 1,000 characters of text in each row.

Each read runs in a new process. It writes up to 1 GB at a time to the temporary folder. Linux only.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
import zlib
from pathlib import Path

from counterturn.envs.data.table import read_table

ROWS, BATCH, CHARACTERS = 1_000_000, 50_000, 500
LINES = {
    ".csv": "city{},{},{},{}\n",
    ".jsonl": '{{"city": "city{}", "age": {}, "story": "{}", "notes": "{}"}}\n',
}


def write(path, rows, characters):
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"city": pa.string(), "age": pa.int64(), "story": pa.string(), "notes": pa.string()})
    with pq.ParquetWriter(path, schema) if path.suffix == ".parquet" else path.open("w") as file:
        if path.suffix == ".csv":
            file.write("city,age,story,notes\n")
        for first in range(0, rows, BATCH):
            numbers = range(first, min(first + BATCH, rows))
            texts = [f"{row} ".ljust(characters, "x")[:characters] for row in numbers]
            cities, ages = [row % 1000 for row in numbers], [row % 90 for row in numbers]
            if path.suffix == ".parquet":
                file.write_table(pa.table([[f"city{own}" for own in cities], ages, texts, texts], schema=schema))
            else:
                file.writelines(map(LINES[path.suffix].format, cities, ages, texts, texts))


def read(path):
    began = time.process_time()
    rows = read_table(path, ["city", "age"]).rows
    seconds = time.process_time() - began
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return peak, seconds, (len(rows), zlib.crc32(repr(rows).encode()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    rows = 100 if parser.parse_args().toy else ROWS
    ratios, contents = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".parquet", *LINES):
            peaks, path = [], Path(folder, f"table{suffix}")
            for characters in (0, CHARACTERS):
                write(path, rows, characters)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    peak, seconds, content = pool.apply(read, [path])
                print(f"{suffix}, {2 * characters} characters a row: {peak:.0f} MiB, {seconds:.1f} CPU seconds")
                peaks.append(peak)
                contents.add(content)
            ratios[f"memory_with_long_text_{suffix[1:]}"] = round(peaks[1] / peaks[0], 2)
            path.unlink()
    assert [count for count, _ in contents] == [rows], "The files gave different tables."
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()
