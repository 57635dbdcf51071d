import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt import ModelError
from graphopt.io import csv_bytes, read_series, series

COLUMNS = {"load": ["demand"], "temperature": ["temp"]}
ZONE = "America/New_York"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_series(tmp_path / "table.csv", COLUMNS, **options)

    return read


SPELLINGS = {
    "clean": "time,load,temperature\n2017-01-31T13:00,1200.5,-3\n2017-01-31T14:00,1300,\n",
    "german": "Zeit;Temp. [°C];DEMAND (MW)\r\n31.01.2017 13:00;-3;1.200,5\r\n31.01.2017 14:00;;1.300\r\n",
    "american": 'Date,Load,Temp\n1/31/17 1:00 PM,"1,200.5",-3\n1/31/17 2:00 PM,"1,300",N/A\n',
    "titled": "Load\nExported,2024-05-06,7\n\ntime,load,temp\n,MW,C\n2017-01-31 13:00,1200.5,-3\n,,\n"
    "time,load,temp\n2017-01-31 14:00,1300\nTotal,2500.5,\n",
    "unix": " 1.48586760e+09 1.2005e+03 -3\n 1.48587120e+09 1.3e+03 nan\n",
    "milliseconds": "1485867600000\t1200,5\t−3\n1485871200000\t1300\t\n",
    "spaces": "time load (MW) temp\n2017-01-31 13:00 1200,5 -3\n2017-01-31 14:00 1300 NA\n",
    "clock column": "date,time,load,temp\n31-Jan-2017,13:00,1200.5,-3\n31-Jan-2017,14:00,1300,\n",
    "hour column": "2017/01/31,13,1200.5,-3\n2017/01/31,14,1300,\n",
    "hour ending": "Date,Hour Ending,load,temp\n20170131,14,1200.5,-3\n20170131,15,1300,\n",
    "parts": "year,month,day,hour,load,temp\n2017,1,31,13,1200.5,-3\n2017,1,31,14,1300,\n",
    "serial days": "time,load,temp\n42766.54167,1200.5,-3\n42766.58333,1300,\n",
    "indexed": ",time,load,temp\n0,2017-01-31 13:00:00+01:00,1200.5,-3\n1,2017-01-31 14:00:00+01:00,1300,\n",
    "repeated": "time,load,temp\n2017-01-31 14:00,1300,\n2017-01-31 13:00,1200,-3\n2017-01-31 13:00,1201,\n",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_gives_the_same_table(read, text):
    table = read(text)
    assert list(table.index) == [pd.Timestamp(2017, 1, 31, 13), pd.Timestamp(2017, 1, 31, 14)]
    assert list(table) == ["load", "temperature"]
    np.testing.assert_array_equal(table, [[1200.5, -3], [1300, np.nan]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(read, encoding):
    assert read(SPELLINGS["german"], encoding).equals(read(SPELLINGS["clean"]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    day=st.sampled_from(["2017-03-12", "2017-11-05", "2016-02-29"]),
    form=st.sampled_from(["%Y-%m-%dT%H:%M%z", "%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%b %d %Y %I:%M %p"]),
    separator=st.sampled_from(",;\t|"),
    step=st.sampled_from([1, -1]),
    # A run of nines is a code for a missing value.
    values=st.lists(
        st.floats(-1e9, 1e9).filter(lambda value: "999" not in str(value)), min_size=12, max_size=12
    ),
)
def test_what_is_written_is_read_across_clock_changes(tmp_path_factory, day, form, separator, step, values):
    times = pd.date_range(day, periods=12, freq="30min", tz=ZONE)
    path = tmp_path_factory.mktemp("series") / "table.csv"
    written = pd.DataFrame({"load": values, "temperature": 0.5}, times)
    written[::step].to_csv(path, sep=separator, decimal="," if separator == ";" else ".", date_format=form)
    table = read_series(path, COLUMNS, zone=ZONE)
    assert list(table.index) == list(times)
    assert table["load"].tolist() == values


@pytest.mark.parametrize("spring", [range(1, 24), [1, 2, *range(4, 25)]], ids=["counted", "skipping"])
def test_days_of_23_and_25_numbered_hours(read, spring):
    numbers = {"2017-03-12": spring, "2017-11-05": range(1, 26)}
    rows = "".join(f"{day},{hour},1,0\n" for day, hours in numbers.items() for hour in hours)
    table = read("date,hour,load,temp\n" + rows, zone=ZONE)
    days = [pd.date_range(day, periods=len(hours), freq="h", tz=ZONE) for day, hours in numbers.items()]
    assert list(table.index) == [*days[0], *days[1]]


def test_a_header_can_say_utc(read):
    table = read("Time (UTC),load,temp\n2017-01-31 13:00,1,2\n", zone=ZONE)
    assert table.index[0].hour == 8


def test_an_optional_column_may_be_absent(read):
    assert list(read("time,load\n2017-01-31 13:00,1\n", optional=["temperature"])) == ["load"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row with a time"),
        ("time,load,temp\n", "no row with a time"),
        ("PK\3\4\0\0\1", "not a text file"),
        ("time,load,temp\n01/02/2017 00:00,1,2\n", "line 2: '01/02/2017' may be day/month"),
        ("time,load,temp\n13/02/2017,1,2\n14/02/2017,1,2\n02/15/2017,1,2\n", "line 4: '02/15/2017'"),
        ("time;load;temp\n2017-01-31;1,234;2\n", "line 2, load: '1,234' may have a decimal comma"),
        ("time,load,temp\n2017-01-31,1,2\n2017-02-01,high,2\n", "line 3, load: 'high' is not a number"),
        ("time,load,temp\n2017-01-31,1,2\nsoon,1,2\n2017-02-01,1,2\n", "line 3: 'soon' is not a time"),
        ("time,load,temp\n2017-01-31 25:00,1,2\n", "no valid time of day"),
        ("time,load,temp\n2017-01-31,1,5,2,5\n", "line 2 has 5 cells where 3"),
        ("time,load,temp\n2017-01-31,1e999,2\n", "too large"),
        ("time,load,temp\n2017-01-31 01:00Z,1,2\n2017-01-31 02:00,1,2\n", "line 3: .* no UTC offset"),
        ("time,power,heat\n2017-01-31,1,2\n", "no column is headed 'load'"),
        ("time,load (MW),load (kW),temp\n2017-01-31,1,1000,2\n", "could each be 'load'"),
        ("1485867600 1\n", "no column is left for temperature"),
    ],
)
def test_a_refusal_names_the_cause(read, text, cause):
    with pytest.raises(ModelError, match=cause):
        read(text)


def test_a_missing_or_huge_file_and_an_unknown_zone_are_refused(tmp_path):
    path = tmp_path / "table.csv"
    with pytest.raises(ModelError, match=r"table\.csv: No such file"):
        read_series(path, COLUMNS)
    with path.open("wb") as file:
        file.truncate(series.LIMITS.size + 1)
    with pytest.raises(ModelError, match="limit of 32 MiB"):
        read_series(path, COLUMNS)
    with pytest.raises(ModelError, match="not a time zone"):
        read_series(path, COLUMNS, zone="Mars/Olympus")


def test_a_line_break_in_a_cell_does_not_join_its_digits(read):
    table = read('time,"load\n(MW)",temp\n2017-01-31 13:00,12,-3\n')
    assert table["load"].tolist() == [12] and table.attrs["units"] == {"load": "MW"}
    with pytest.raises(ModelError, match="'1 2' is not a number"):
        read('time,load,temp\n2017-01-31 13:00,"1\n2",-3\n')


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_text_of_any_type_is_not_written_as_a_formula(dtype):
    table = pd.DataFrame({"name": pd.Series(["=1+1", "-2", None], dtype=dtype)})
    assert csv_bytes(table).splitlines() == [b"index,name", b"0,'=1+1", b"1,-2", b"2,"]
