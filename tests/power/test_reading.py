"""Case files as they are really written: each is read exactly, or refused with its line."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from grids import case_text, grid_tables
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from graphopt import ModelError
from graphopt.power import OPF, read_case
from graphopt.power.flow import power_flow

TABLES = grid_tables(5, 0)
TEXT = case_text(TABLES)
END = TEXT.count("\n") + 1


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("case") / "grid.m"

    def reader(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_case(path)

    return reader


def tables_of(case):
    return [case.buses.reset_index().to_numpy(), case.generators.to_numpy(), case.branches.to_numpy()]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT.replace("\n", "\r\n"), "utf-8-sig"),
        (TEXT.replace(";\n", "; % Zürich's ] 50%\n\n"), "latin-1"),
        (TEXT.replace(";\n\t", "\n").replace("\t", ", ").replace("[\n, ", "[ ...\n"), "utf-8"),
        (TEXT.replace("mpc", "net") + "net.bus_name = {\n'a; %b';\n'c''s }';\n};\nend\n", "utf-8"),
        (
            TEXT.replace("mpc = ", "[baseMVA, bus, gen, branch, areas, gencost] = ").replace("mpc.", ""),
            "utf-8",
        ),
        (TEXT + "%{\nmpc.baseMVA = 1;\n%}\nif 0\n mpc.bus(:, 3) = 0;\nend\nreturn;\nmpc.gen = [];", "utf-8"),
        (TEXT.replace("= 100;", "= 2 * 50;").replace("\t230\t", "\t460/2\t"), "utf-8"),
    ],
)
def test_other_spellings_give_the_same_case(read, text, encoding):
    case = read(text, encoding)
    assert case.base_mva == 100
    for found, expected in zip(tables_of(case), TABLES.values(), strict=False):
        assert np.allclose(found, expected, rtol=1e-12)
    assert np.allclose([cost.coefficients for cost in case.costs], TABLES["gencost"][:, 4:])


def test_trailing_statements_are_applied(read):
    case = read(
        TEXT
        + "[PQ, PV, REF, NONE, BUS_I, BUS_TYPE, PD, QD, GS, BS, BUS_AREA, VM, ...\n VA, BASE_KV] = idx_bus;\n"
        "[F_BUS, T_BUS, BR_R, BR_X] = idx_brch;\nvolts = mpc.bus(1, BASE_KV) * 1e3;\n"
        "mpc.branch(:, [BR_R BR_X]) = mpc.branch(:, [BR_R BR_X]) / (volts^2 / 1e8);\n"
        "mpc.bus(:, QD) = mpc.bus(:, PD) * sin(acos(0.8));\n"
    )
    assert np.allclose(case.branches["x"], TABLES["branch"][:, 3] / 529)
    assert np.allclose(case.buses["Qd"], 0.6 * TABLES["bus"][:, 2])


def changed(name, row, column, value):
    tables = {key: rows.copy() for key, rows in TABLES.items()}
    tables[name][row, column] = value
    return case_text(tables), TEXT[: TEXT.index(f"mpc.{name} =")].count("\n") + 2 + row


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (*changed("bus", 2, 0, TABLES["bus"][0, 0]), "an earlier bus has this id"),
        (*changed("bus", 3, 2, np.nan), "Pd is not a finite number"),
        (*changed("gen", 1, 0, 999), "this generator's bus is not in the case"),
        (*changed("branch", 4, slice(2, 4), 0), "this branch has no impedance"),
        (*changed("gencost", 1, 3, 9), "does not have 9 coefficients"),
        (
            TEXT.replace("\t1.06\t0.94;", "\t1.06;", 2).replace("\t1.06;", "\t1.06\t0.94;", 1),
            6,
            "this row has 12",
        ),
        (TEXT.replace("\t230\t", "\t23O\t", 1), 5, "'23O' is not a number"),
        (TEXT.replace("\t230\t", "\t240 - 10\t"), 5, "'-' is not a number"),
        (TEXT + "mpc = scale_load(2, mpc);", END, "scale_load is not"),
        (TEXT + "for k = 1:2\nmpc.bus(k, 3) = 0;\nend", END, "cannot apply `for k"),
        (TEXT + "mpc.bus(mpc.bus(:, 2) == 1, 3) = 0;", END, "cannot apply"),
        (TEXT + "system('echo hello');", END, "cannot apply"),
        (TEXT + "mpc.dcline = [1 2 1];", END, "dcline must be a matrix with 17 columns"),
        (TEXT + "mpc.switch = [1 2 0 0 0 9 1\n1 2 0 0 1 9 1];", END + 1, "mpc.switch"),
        (TEXT + f"mpc.storage = [{'1 ' * 17}];", END, "mpc.storage"),
        (TEXT + f"mpc.convdc = {{{'1 ' * 34}}};", END, "mpc.convdc"),
        (TEXT + "%column_names% c_rating_a\nmpc.branch_limits = [40];", END + 1, "limits on currents"),
        (TEXT + "mpc.user_constraints.nli = { {'cap', 1} };", END, "mpc.user_constraints.nli"),
        (TEXT + "mpc.A = sparse(1, 1, 1);", END, "mpc.A"),
        (TEXT + "a = f(1);\nmpc.bus(1, 3) = a;", END + 1, "a is unknown"),
        (TEXT + "a = 1, mpc.baseMVA = 1;", END, "cannot apply"),
    ],
)
def test_a_fault_is_refused_with_its_line(read, text, line, cause):
    with pytest.raises(ModelError, match=rf"line {line}: .*{re.escape(cause)}"):
        read(text)


def widened(name, *columns):
    return case_text(TABLES | {name: np.hstack([TABLES[name], np.tile(columns, (len(TABLES[name]), 1))])})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        changed("gen", 0, [1, 2, 5, 6], np.nan)[0],
        changed("bus", 2, [6, 7, 8, 9, 10], np.nan)[0],
        TEXT.replace("mpc.branch = [", f"mpc.branch = [1 999 {'NaN ' * 8} 0 NaN NaN;"),
        widened("gen", 0, 200, -60, 80, -70, 80),
        TEXT + "mpc.switch = [1 2 0 0 0 9 1];\nmpc.svc = zeros(0, 11);\nmpc.dcline = [1 2 0];",
        TEXT + "mpc.bus_name{1} = 'a';\nmpc.gen_name = cellstr(num2str(1));\ndisp('x = 1');",
    ],
)
def test_data_with_no_effect_changes_nothing(read, text):
    assert OPF(read(text)).solve().objective == pytest.approx(OPF(read(TEXT)).solve().objective)


def test_an_unknown_table_is_named(read):
    with pytest.warns(UserWarning, match=r"mpc\.if\.lims"):
        read(TEXT + "mpc.if.lims = [1 -10 10];")


@pytest.mark.parametrize(
    ("version", "limit"), [("mpc.version = '1';", 0), ("", 0), ("mpc.version = '2';", 30)]
)
def test_saved_flows_of_version_1_are_no_limits(read, version, limit):
    case = read(widened("branch", 1, 2, 3, 4).replace("mpc.version = '2';", version))
    assert (case.branches["angmax"] == limit).all()


@pytest.mark.parametrize(("shifts", "limit"), [((330, 30, 0), 60), ((150, 150, 60), 0), ((-690, 0, 330), 60)])
def test_shifts_that_add_up_to_whole_turns_cost_nothing(read, shifts, limit):
    def cost(shifts):
        tables = grid_tables(3, 0)
        tables["branch"] = tables["branch"][:3]
        tables["branch"][:, 9], tables["branch"][:, 11:] = shifts, (-limit, limit)
        return OPF(read(case_text(tables))).solve().objective

    assert cost(shifts) == pytest.approx(cost([0, 0, 0]))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.integers(0, len(TEXT)), st.integers(0, 30), st.text("[]{}();:,.'\"%\n\t -+*/^=e019mpcInf", max_size=6)
)
def test_damaged_text_is_read_or_refused_but_never_crashes(read, start, length, inserted):
    try:
        case = read(TEXT[:start] + inserted + TEXT[start + length :])
    except ModelError:
        return
    assert set(case.generators["bus"]) <= set(case.buses.index)
    assert np.isfinite(case.buses[["Pd", "Qd"]]).all(axis=None)


def mat_bytes(variables, **options):
    savemat(buffer := io.BytesIO(), variables, **options)
    return buffer.getvalue()


MPC = TABLES | {"baseMVA": 100, "version": "2", "bus_name": np.array([["a"], ["bc"]], object)}
MAT = mat_bytes({"mpc": MPC})


@pytest.fixture(scope="module")
def read_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def reader(content, name="grid.mat"):
        (folder / name).write_bytes(content)
        return read_case(folder / name)

    return reader


@pytest.mark.parametrize(
    "content",
    [MAT, mat_bytes({"mpc": MPC}, do_compression=True), mat_bytes({"results": MPC, "x": 1}), mat_bytes(MPC)],
    ids=["struct", "compressed", "other name", "variables"],
)
def test_a_mat_file_gives_the_same_case(read_bytes, content):
    case = read_bytes(content)
    for found, expected in zip(tables_of(case), TABLES.values(), strict=False):
        assert (found == expected).all()
    assert np.allclose([cost.coefficients for cost in case.costs], TABLES["gencost"][:, 4:])


def test_the_conductance_that_pandapower_saves_apart_draws_power(read_bytes):
    """A line's conductance is half a shunt at each of its ends."""
    conductances, bus = np.zeros(len(TABLES["branch"])), TABLES["bus"].copy()
    conductances[0] = 0.04
    bus[:2, 4] += 2
    beside, as_shunts = (
        read_bytes(mat_bytes({"mpc": MPC | more})) for more in ({"branch_g": conductances}, {"bus": bus})
    )
    assert np.allclose(power_flow(beside).generators, power_flow(as_shunts).generators, atol=1e-7)


def compressed(element):
    packed = zlib.compress(element, 1)
    return MAT[:128] + struct.pack("<II", 15, len(packed)) + packed


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"0, 100.0, 33 / PSS(R)E\n1,'A',230.0,3\n", "a.RAW", "a PSS/E case"),
        (b'{"_module": "pandapower.auxiliary"}', "a.json", "JSON, as pandapower"),
        (b"PK\x03\x04\x00", "a.xlsx", "a spreadsheet"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM", "a.mat", "version 7.3"),
        (b"# Created by Octave 9\n# name: mpc\n1 2 3\n", "a.mat", "Octave's text format"),
        (MAT[:-40], "a.mat", "damaged MAT-file"),
        (mat_bytes({"a": MPC, "b": MPC}), "a.mat", "holds the cases a, b"),
        (mat_bytes({"mpc": MPC | {"bus": TABLES["bus"] * 1j}}), "a.mat", "complex numbers"),
        (
            mat_bytes({"mpc": MPC | {"gen": TABLES["gen"] + 1000}}),
            "a.mat",
            "row 1 of mpc.gen: this generator's",
        ),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_another_format_is_refused_by_name(read_bytes, content, name, cause):
    with pytest.raises(ModelError, match=re.escape(cause)):
        read_bytes(content, name)


def test_a_mat_file_cannot_ask_for_more_than_the_limits(read_bytes, monkeypatch):
    small = mat_bytes({"bus": np.zeros((3, 5))})
    with pytest.raises(ModelError, match="limit of 30,000,000 numbers"):
        read_bytes(small.replace(struct.pack("<ii", 3, 5), struct.pack("<ii", 10**6, 10**6)))
    monkeypatch.setattr("graphopt.power.files.matfile.MOST_EXPANDED_BYTES", 2**20)
    with pytest.raises(ModelError, match="expands to more than the limit of 1 MiB"):
        read_bytes(compressed(bytes(2**21)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, len(MAT) - 1), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore:.*are not used")
def test_a_damaged_mat_file_is_read_or_refused_but_never_crashes(read_bytes, start, noise):
    try:
        case = read_bytes(MAT[:start] + noise + MAT[start + len(noise) :])
    except ModelError:
        return
    assert np.isfinite(case.buses[["Pd", "Qd"]]).all(axis=None)
