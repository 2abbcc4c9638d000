"""Tables from other tools, and what is refused with advice."""

import datetime
import re

import numpy as np
import polars as pl
import pytest
from pytest import approx

import vebpm_py as vb
from tests.support import A

COUNTS = "--counts", "x"
AREAS = ["North", "Vale", "South", "Moor", "East", "West", "Hill", "Dale"]


def lines(header, *columns, separator=","):
    rows = (separator.join(map(str, row)) for row in zip(*columns, strict=True))
    return "\n".join([header, *rows, ""])


def prior(found):
    return approx((found["exact"]["mean"], found["exact"]["var"]), abs=5e-5)


@pytest.mark.parametrize(
    ("name", "flags", "advice", "expected"),
    [
        (
            "summary-rows/sample.counts.txt",
            "--no-header --counts 2",
            "--totals drop",
            (2.5257, 1.0581),
        ),
        (
            "cdc-wonder/export.txt",
            "--counts Deaths --exposure Population",
            "--totals drop",
            (-7.7351, 0.2657),
        ),
        (
            "eurostat/toy_events.tsv",
            "--counts 2031 --omit-missing",
            "--status-letters ignore",
            (3.2273, 0.6192),
        ),
    ],
)
def test_exports_of_other_tools(vebpm, name, flags, advice, expected):
    assert prior(vebpm.follow(advice, "fit", vebpm.inputs / name, *flags.split())) == expected


@pytest.mark.parametrize(
    ("name", "flags", "covariates"),
    [
        ("r-row-names/nests.txt", ["nests", "--exposure", "hours"], []),
        (
            "code-na/cases.csv",
            ["cases", "--exposure", "people", "--category", "iso2", "--missing", ""],
            ["--category", "g"],
        ),
    ],
)
def test_a_file_gives_the_fit_of_its_clean_twin(vebpm, name, flags, covariates):
    path = vebpm.inputs / name
    found = vebpm.json("fit", path, "--counts", *flags)
    clean = vebpm.json("fit", path.with_name("clean.csv"), *COUNTS, "--exposure", "s", *covariates)
    assert list(found["exact"].values()) == list(clean["exact"].values())


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("counts", ["cases", "population"])
def test_a_header_from_numpy(vebpm, delimiter, counts):
    table = {"cases": A, "population": [10, 20, 5, 10, 40, 10, 20, 20]}
    path = vebpm.folder / "t.txt"
    np.savetxt(path, np.c_[*table.values()], delimiter=delimiter, header=delimiter.join(table))
    found = vebpm.json("fit", path, "--counts", counts)
    assert found["exact"]["loglik"] == vb.fit_exact(table[counts]).loglik


def test_two_columns_under_a_comment_are_not_grouped_thousands(vebpm):
    path = vebpm.file("# x s\n12 400\n7 200\n")
    assert "several columns ('x', 's')" in vebpm.error("fit", path)


@pytest.mark.parametrize("at", range(6))
def test_a_sum_of_the_rest_wherever_it_stands(vebpm, at):
    rows = ["AT,4", "BE,31", "DE,19", "FR,7", "IT,21"]
    path = vebpm.file("\n".join(["geo,x", *rows[:at], "EU27_2020,82", *rows[at:]]))
    found = vebpm.follow("--totals drop", "fit", path, *COUNTS)
    assert (prior(found), found["total_rows"]) == ((2.6031, 0.4416), [at + 2])
    assert vebpm.follow("--totals keep", "fit", path, *COUNTS)["rows"] == 6


def test_the_tallies_of_star(vebpm):
    names = ["N_unmapped", "N_multimapping", "N_noFeature", "N_ambiguous", "g1", "g2", "g3"]
    path = vebpm.file(lines("gene,x", names, [900, 70, 500, 8, 2, 30, 9]))
    found = vebpm.follow("--totals drop", "fit", path, *COUNTS)
    assert found["exact"]["loglik"] == vb.fit_exact([2, 30, 9]).loglik


def test_a_first_row_of_data_is_not_taken_for_a_header(vebpm):
    path = vebpm.file("a\t5\nb\t2\nc\t30\nd\t9\n")
    assert "--no-header" in vebpm.error("fit", path)
    assert vebpm.follow("--no-header", "fit", path, "--counts", "2")["rows"] == 4
    assert vebpm.follow("--header", "fit", path, "--counts", "5")["rows"] == 3


@pytest.mark.parametrize(
    ("encoding", "advice"),
    [("mac_roman", "--encoding mac_roman"), ("utf-16-le", None), ("utf-32", None)],
)
def test_another_encoding_must_be_named(vebpm, encoding, advice):
    path = vebpm.file(lines("g,x", ["Prè", "Prê", "x"] * 3, [*A, 5]).encode(encoding))
    arguments = "fit", path, *COUNTS, "--category", "g"
    assert (advice or "--encoding") in vebpm.error(*arguments)
    found = vebpm.json(*arguments, "--encoding", encoding)["exact"]
    assert (found["var"], "coef_g[Prê]" in found) == (approx(0.6554, abs=5e-5), True)
    for wrong in ("utf-8", "no-such-code", "hex"):
        assert f"--encoding {wrong}" in vebpm.error(*arguments, "--encoding", wrong)


@pytest.mark.parametrize("dittos", [(1, 3), (1, 2), (0, 7), (4,), (7,), (1, 3, 5)])
@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("step", [1, -1])
def test_ditto_marks_lose_no_row(vebpm, dittos, separator, step):
    areas = ['"' if k in dittos else area for k, area in enumerate(AREAS)]
    text = lines(separator.join(["area", "x"][::step]), *[areas, A][::step], separator=separator)
    message = vebpm.error("fit", vebpm.file(text), *COUNTS)
    assert int(re.search(r'row (\d+) .*quote.* as """"', message)[1]) - 2 in dittos
    assert prior(vebpm.json("fit", vebpm.file(text.replace('"', '""""')), *COUNTS)) == (
        0.3236,
        1.9847,
    )


@pytest.mark.parametrize(
    ("text", "wrong", "right"),
    [
        ("a,x,s\np,2,10\nq30,10\nr,9,10\n", "q30", "q,30"),
        ("a,x\np,2\nq,r,30\ns,9\n", "q,r", '"q,r"'),
        ("the area x s\np 2 5\nq 30 5\nr 9 5\n", "the area", '"the area"'),
        ("id,x,s\n2,10\n30,10\n9,10\n", "id,", ""),
    ],
)
def test_a_row_out_of_line_with_the_header(vebpm, text, wrong, right):
    assert "fields but the header has" in vebpm.error("fit", vebpm.file(text), *COUNTS)
    found = vebpm.json("fit", vebpm.file(text.replace(wrong, right)), *COUNTS)
    assert found["exact"]["loglik"] == vb.fit_exact([2, 30, 9]).loglik


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("names", [["1", "2", "3"], ['"p"', '"q"', '"r"']])
def test_row_names_and_an_empty_last_column_are_ambiguous(vebpm, separator, names):
    header = separator.join(["n", "x", "note"])
    text = lines(header, names, [2, 30, 9], [1, 20, 4], [""] * 3, separator=separator)
    assert "ambiguous" in vebpm.error("fit", vebpm.file(text), *COUNTS)
    for mended, x in ((f"id{separator}{header}", [1, 20, 4]), (header + separator, [2, 30, 9])):
        found = vebpm.json("fit", vebpm.file(text.replace(header, mended)), *COUNTS)
        assert found["exact"]["loglik"] == vb.fit_exact(x).loglik


@pytest.mark.parametrize("text", ['x,"note\n1,a\n2,"\n3,b\n9,c\n', '"x\n1\n2"\n3\n9\n'])
def test_a_quote_in_the_header_loses_no_row(vebpm, text):
    assert "row 1 opens a quote" in vebpm.error("fit", vebpm.file(text), *COUNTS)


def test_a_header_one_field_short_is_never_passed_in_silence(vebpm):
    result = vebpm.run("fit", vebpm.file(lines("x\ts", AREAS, A, A, separator="\t")), *COUNTS)
    assert (result.exit_code, "warning: the header is one field" in result.stderr) == (0, True)


def test_a_vector_from_r(vebpm):
    path = vebpm.file(lines('"x"', [f'"{k}"' for k in range(8)], A, separator=" "))
    assert prior(vebpm.json("fit", path, *COUNTS)) == (0.3236, 1.9847)


def test_notes_are_reported_and_a_last_missing_count_is_no_note(vebpm):
    text = lines("area,x", AREAS, A)
    assert vebpm.json("fit", vebpm.file(text + "---\nA note\n"), *COUNTS)["notes_row"] == 10
    assert vebpm.json("fit", vebpm.file(text + "# 9,4\n"), *COUNTS)["rows"] == 9
    for last in ("Fell,\n", "\nFell,\n", "\nFell,NA\n"):
        assert (
            vebpm.follow("--omit-missing", "fit", vebpm.file(text + last), *COUNTS)["omitted"] == 1
        )


@pytest.mark.parametrize("levels", [["BW", "NA", "ZA"], ["K", "Na", "Cl"], ["Nan", "Tak", "Trat"]])
def test_a_level_written_like_a_missing_value(vebpm, levels):
    path = vebpm.file(lines("g,x", levels * 3, [*A, 5]))
    arguments = "fit", path, *COUNTS, "--covariate", "g"
    assert vebpm.follow('--missing ""', *arguments, "--omit-missing")["omitted"] == 0
    assert vebpm.follow(r"--missing \w+ --omit-missing", *arguments)["omitted"] == 3


def test_na_among_unlike_levels_is_missing(vebpm):
    path = vebpm.file(lines("g,x", ["north", "NA", "south"] * 3, [*A, 5]))
    assert vebpm.follow("--omit-missing", "fit", path, *COUNTS, "--category", "g")["omitted"] == 3


@pytest.mark.parametrize("word", ["Suppressed", "Not Applicable", "<5", "-"])
@pytest.mark.parametrize("command", ["fit", "check"])
def test_a_word_among_the_counts_can_be_missing(vebpm, word, command):
    path = vebpm.file(lines("x", [word, *A]))
    assert ("--range" in vebpm.error(command, path)) == (command == "fit")
    found = vebpm.follow('--missing ".*" --omit-missing', command, path)
    assert (found["rows"], found["omitted"]) == (9, 1)


@pytest.mark.parametrize("code", [999, 999.0])
def test_missing_words_replace_the_usual_ones_and_can_be_numbers(vebpm, code):
    flags = *COUNTS, "--omit-missing", "--missing", "999"
    pl.DataFrame({"a": 1, "x": [code, *A, None]}).write_parquet(vebpm.folder / "t.parquet")
    for path in (vebpm.folder / "t.parquet", vebpm.file(lines("a,x", "a" * 10, [code, *A, ""]))):
        found = vebpm.json("fit", path, *flags)
        assert (prior(found), found["omitted"]) == ((0.3236, 1.9847), 2)
    assert "'NA' is not a number" in vebpm.error("fit", vebpm.file("x\n1\nNA\n"), *flags)


def test_status_letters_on_any_number(vebpm):
    z = [1, "2 p", "3 ep", "4 b", "5 e", 6, "7 p", "8 p", ": c"]
    path = vebpm.file(lines("x,z", [*A, 4], z))
    flags = *COUNTS, "--covariate", "z", "--omit-missing"
    found = vebpm.follow("--status-letters ignore", "fit", path, *flags)
    assert found["exact"]["coef_z"] == approx(vb.fit_exact(A, covariates=range(1, 9)).coef[0])


def test_a_range_enters_the_likelihood(vebpm):
    x, s = ["Suppressed", 12, 40, "Suppressed", 25, 11, 30], [1, 2, 3, 2, 1, 4, "Not Applicable"]
    path, output = vebpm.file(lines("x,s", x, s)), vebpm.folder / "o.csv"
    flags = *COUNTS, "--exposure", "s", "--missing", "Not Applicable", "--omit-missing"
    found = vebpm.follow('--range "Suppressed=1:9"', "fit", path, *flags, "--output", output)
    expected = vb.fit_exact([1, 12, 40, 1, 25, 11], s[:6], upper=[9, 12, 40, 9, 25, 11])
    assert found["exact"]["loglik"] == approx(expected.loglik)
    assert (found["variational"], found["range_rows"], found["omitted"]) == (None, 2, 1)
    written = pl.read_csv(output, infer_schema=False)
    assert written["x"].to_list() == list(map(str, x))
    assert written["rate"].cast(float)[:6].to_list() == approx(expected.posterior.rate)


@pytest.mark.parametrize("word", ["7+", ">=7", "99"])
def test_a_range_without_an_end_is_censoring(vebpm, word):
    path = vebpm.file(lines("x", [word if x >= 7 else x for x in A]))
    expected = vb.fit_exact(np.minimum(A, 7), censored=np.array(A) >= 7).loglik
    assert vebpm.json("fit", path, "--range", f"{word}=7:")["exact"]["loglik"] == approx(expected)


@pytest.mark.parametrize(
    "ranges", [["S"], ["S=9:1"], ["=1:9"], ["S=:9"], ["S=1.5:9"], ["S=1:9", "s=2:9"]]
)
def test_a_range_that_makes_no_sense(vebpm, ranges):
    flags = [f"--range={text}" for text in ranges]
    assert "error: --range" in vebpm.error("fit", vebpm.file("x\n12\nS\n"), *flags)


@pytest.mark.parametrize("value", [datetime.timedelta(1), [1], b"\xff", {"a": 1}])
@pytest.mark.parametrize(
    "flag", ["--counts", "--exposure", "--covariate", "--category", "--censored"]
)
def test_parquet_types_that_hold_no_numbers(vebpm, value, flag):
    path = vebpm.folder / "t.parquet"
    pl.DataFrame({"x": [*A, None], "g": [value] * 9}).write_parquet(path)
    assert "the column 'g' holds" in vebpm.error("fit", path, *COUNTS, flag, "g")
    arguments = "fit", path, *COUNTS, "--omit-missing", "--output"
    assert "'g' cannot be written as text; write .parquet" in vebpm.error(
        *arguments, vebpm.folder / "o.csv"
    )
    assert vebpm.json(*arguments, vebpm.folder / "o.parquet")["omitted"] == 1


def test_wide_integers_are_numbers_and_dates_are_not(vebpm):
    path, days = vebpm.folder / "t.parquet", pl.Series(A).cast(pl.Date)
    wide = pl.DataFrame({"x": A, "z": range(8)}).cast(pl.Int128)
    wide.with_columns(day=days).write_parquet(path)
    found = vebpm.json("fit", path, *COUNTS, "--covariate", "z", "--output", vebpm.folder / "o.csv")
    assert found["exact"]["loglik"] == vb.fit_exact(A, covariates=range(8)).loglik
    assert "'day' holds Date" in vebpm.error("fit", path, "--counts", "day")


def test_a_folder_of_parquet_parts(vebpm):
    folder, output = vebpm.folder / "table.parquet", vebpm.folder / "o.csv"
    (folder / "year=2020").mkdir(parents=True)
    for k, x in enumerate(A, 7):
        pl.DataFrame({"x": [x]}).write_parquet(part := folder / "year=2020" / f"part.{k}.parquet")
    for name in ("_SUCCESS", "._part.parquet"):
        (folder / name).write_text("not a part")
    vebpm.json("fit", folder, *COUNTS, "--output", output)
    assert pl.read_csv(output).select("x", "year").rows() == [(x, 2020) for x in A]
    assert "never overwritten" in vebpm.error("fit", folder, *COUNTS, "--output", part)


def test_a_table_is_not_written_as_h5ad(vebpm):
    message = vebpm.error("fit", vebpm.file("1\n5\n"), "--output", vebpm.folder / "o.h5ad")
    assert "needs a matrix" in message


@pytest.mark.parametrize(
    "more", [["check"], ["fit", "--zero-truncated"], ["fit", "--mixture", "scale"]]
)
@pytest.mark.parametrize(
    ("bad", "advice"), [("2.5", "--allow-fractional"), ("NA", "--omit-missing")]
)
def test_advice_on_a_value_holds_for_every_kind_of_fit(vebpm, more, bad, advice):
    assert vebpm.follow(advice, *more, vebpm.file(lines("x", [1, 3, 12, 2, 7, bad])))["rows"] == 6


def test_advice_to_change_the_file(vebpm):
    path = vebpm.file(lines("x,x", A, A))
    assert "rename one" in vebpm.error("fit", path, *COUNTS)
    assert vebpm.json("fit", vebpm.file(lines("x,y", A, A)), *COUNTS)["rows"] == 8
    pl.DataFrame({"x": A}).write_parquet(path)
    assert "name it .h5, .h5ad, .parquet" in vebpm.error("fit", path)
    assert vebpm.json("fit", path.rename(path.with_suffix(".parquet")))["rows"] == 8
