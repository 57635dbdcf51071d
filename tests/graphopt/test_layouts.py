"""Time series and loads come through one reader, which treats units, codes and footers alike in both."""

import numpy as np
import pytest

from graphopt import ModelError
from graphopt.io import read_series
from graphopt.models.forecasting.days import read_days
from graphopt.power import read_case
from graphopt.power.loads import read_loads
from graphopt.power.network import PowerNetwork

CASE = """mpc.baseMVA = 100;
mpc.bus = [2 3 10 5 0 0 1 1 0 230 1 1.1 0.9; 3 1 10 5 0 0 1 1 0 230 1 1.1 0.9];
mpc.gen = [2 0 0 50 -50 1 100 1 200 0];
mpc.branch = [2 3 0.01 0.1 0 0 0 0 0 0 1];
"""
HEADER = "time,Pd_2,Pd_3\n"
ROWS = ["2020-01-01 00:00,20,90\n", "2020-01-01 01:00,21,91\n", "2020-01-01 02:00,25,80\n"]
BODY, VALUES = "".join(ROWS), [[20, 90], [21, 91], [25, 80]]
IN_KILO = "".join(
    f"{row[:16]},{first}000,{second}000\n" for row, (first, second) in zip(ROWS, VALUES, strict=True)
)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return save


@pytest.fixture
def loads(saved):
    network = PowerNetwork(read_case(saved(CASE, "case.m")))
    return lambda text: read_loads(saved(text), network)


@pytest.fixture(params=["series", "loads"])
def read(request, saved, loads):
    if request.param == "loads":
        return lambda text: loads(text).Pd
    names = "Pd_2", "Pd_3"
    return lambda text: read_series(saved(text), dict.fromkeys(names, ()), units=dict.fromkeys(names, "MW"))


@pytest.mark.parametrize(
    "text",
    [
        *(
            HEADER + BODY + footer
            for footer in ("Max,25,91", "Source: EIA", "END", "Summe,66,261", ",66,261", "Yhteensä,66,261")
        ),
        HEADER + BODY + "Total load,66,261\nMean,22,87\nStd,2.6,6.1\n\nAll values in MW",
        HEADER + ROWS[0] + ROWS[1] + "Subtotal,41,181\n" + ROWS[2],
        HEADER + "----,----,----\n,MW,MW\n" + BODY,
        "Site: W street, with a 50 kW boiler\n" + HEADER + BODY,
        HEADER + ",kW,[kW]\n" + IN_KILO,
        "time,Pd_2 (kW),Pd_3_kW\n" + IN_KILO,
        "Loads in kW\ntime,Pd_2 in kW,Pd_3 [kW]\n" + IN_KILO,
    ],
)
def test_units_are_converted_and_footers_are_not_data(read, text):
    assert np.allclose(read(text), VALUES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + BODY + "Later,30,70", "line 5 .* may be data or a line of totals"),
        (HEADER + IN_KILO + "All values in kW", "a note speaks of kW"),
        ("Unit: kW\n" + HEADER + IN_KILO, "title speaks of kW"),
        ("time,Pd_2 (kW),Pd_3\n" + IN_KILO, "another heading speaks of kW, and 'Pd_3' has no unit"),
        (HEADER + ",MW,hp\n" + BODY, "must be in MW"),
        ("time,Pd_2 (MWh),Pd_3\n" + BODY, "must be in MW"),
        ("time,Pd_2 (1000 MW),Pd_3\n" + BODY, "must be in MW"),
        (HEADER + BODY + "(x1000)", "a note says 'x1000'"),
        (",W,W\n" + HEADER + BODY, "title speaks of W"),
        ("time,Pd_2_kW (MW),Pd_3\n" + BODY, "two units"),
    ],
)
def test_doubtful_units_and_rows_are_refused(read, text, cause):
    with pytest.raises(ModelError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("heading", "value"),
    [
        ("temp (°F)", 68),
        ("Temp_degF", 68),
        ("temp [K]", 293.15),
        ("TempC", 20),
        ("temp", 20),
        ("temp (ºF)", 68),
    ],
)
def test_temperatures(saved, heading, value):
    table = read_series(saved(f"time,{heading}\n2020-01-01,{value}\n"), {"temp": []}, units={"temp": "°C"})
    assert table["temp"].item() == pytest.approx(20)


@pytest.mark.parametrize(
    ("code", "level", "is_missing"),
    [
        (-999, 5, True),
        (-9999.9, 5, True),
        (9.96921e36, 5, True),
        (9999, 5, True),
        (9999, 9000, False),
        (-99, -80, False),
    ],
)
def test_codes_for_missing_values(saved, loads, code, level, is_missing):
    text = "time,Pd_2\n" + "".join(
        f"2020-01-01 {hour}:00,{level + hour if hour else code}\n" for hour in range(12)
    )
    first = read_series(saved(text), {"Pd_2": []})["Pd_2"].iloc[0]
    if is_missing:
        assert np.isnan(first)
        with pytest.raises(ModelError, match=r"line 2, Pd_2: .* stands for a missing value"):
            loads(text)
    else:
        assert first == loads(text).Pd[0, 0] == code


def test_files_of_one_study_get_one_unit(saved):
    def day(date, load, temperature):
        return "".join(f"{date} {hour}:00,{load},{temperature}\n" for hour in range(24))

    first = saved("time,Load (MW),Temp (°F)\n" + day("2020-01-01", 2, 68), "first.csv")
    days = read_days(first, saved("time,load_kW,Temp (°C)\n" + day("2020-01-02", 2000, 20)))
    assert np.allclose(days.load, 2) and np.allclose(days.temperature, 68)
    with pytest.raises(ModelError, match="seems to be in °C"):
        read_days(first, saved(day("2020-01-02", 2, 21)))


def test_a_rare_load_of_zero_is_a_gap_and_a_regular_one_is_not(saved):
    def least(is_zero):
        rows = (f"2020-01-0{1 + at // 24} {at % 24}:00,{0 if is_zero(at) else 5},20\n" for at in range(96))
        return read_days(saved("".join(rows))).load.min()

    assert (least(lambda at: at == 30), least(lambda at: at % 24 < 6)) == (5, 0)


def test_a_series_passes_over_no_column_that_may_matter(saved):
    def read(text):
        return read_series(saved(text), {"load": [], "heat": []}, optional=["heat"], units={"load": "MW"})

    with pytest.raises(ModelError, match="'heat_therms' may be 'heat'"):
        read("time,load,heat_therms\n2020-01-01,1,2\n")
    with pytest.warns(UserWarning, match="not read: Wärme"):
        read("time,load,Wärme\n2020-01-01,1,2\n")
    with pytest.raises(ModelError, match=r"line 3: .* has no time of day"):
        read("time,load\n2020-01-01 00:00,1\n2020-01-01,24\n")
    with pytest.raises(ModelError, match="differ in 'zone'"):
        read("time,zone,load\n2020-01-01,north,1\n2020-01-01,south,2\n")
    with pytest.raises(ModelError, match="column of units speaks of kW"):
        read("time,load,unit\n2020-01-01,1,kW\n")


@pytest.mark.parametrize(
    "header", ["MW,Load MVAr", "load,load_q", "p_mw,q_mvar", "P (MW),Power reactive", "MW,Mvar demand"]
)
def test_headings_of_reactive_loads(loads, header):
    assert np.array_equal(loads(f"bus,{header}\n3,100,77\n")[:2], [[[10, 100]], [[5, 77]]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("bus,Pd,Blindleistung\n3,100,77\n", "may be the reactive load"),
        ("bus,Pd,Qd,EV load\n3,100,77,4\n", "may be a further load"),
        ("hour,Pd_2,Qd-three\n1,30,77\n", "not a load's heading"),
        ("Pd_2,Pd_2.1\n30,77\n", "not a load's heading"),
        ("scenario,bus,Pd\na,3,1\nb,3,2\nTotal,3,4\n", "may be a total"),
        ("name,Pd_2\na,11\nTotal outage,12\nc,14\n", "may be a total"),
        ("name,Pd_2\na,11\nb,12\nc,19\nMean (weighted),16\n", "may be data or a line of totals"),
        ("name,Pd_2\na,11\nb,12\nc,14\nYhteensä,37\n", "may be data or a line of totals"),
    ],
)
def test_loads_pass_over_nothing_that_may_matter(loads, text, cause):
    with pytest.raises(ModelError, match=cause):
        loads(text)


def test_totals_that_add_up_the_buses_too_are_left_out(loads):
    assert loads("scenario,bus,Pd\né,2,1\ne\u0301,3,2\nTotal,5,3\n").names == ["é"]


def test_scenarios_may_be_named_like_statistics(loads):
    assert loads("name,Pd_2\n#1,10\n# a note\n#2,30\n").names == ["#1", "#2"]
    assert loads("name,Pd_2\nmin,10\nmax,30\nmean,20\n").names == ["min", "max", "mean"]
    assert loads("name,Pd_2\nlow,10\nbase,20\npeak,30\n").names == ["low", "base", "peak"]
    assert loads("name,Pd_2\nlow,10\nbase,20\nMax,20\n").names == ["low", "base"]
