"""A damaged file gives the clean result or a refusal.

The damage leaves digits alone, as a file with other digits is simply another file. So is a
table whose header has lost a separator: it is what R writes, and is read so with a warning.
"""

import gzip
import json
import re

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import vebpm_py as vb

X = np.array([[15, 1, 9], [2, 38, 4], [70, 3, 11], [6, 21, 12]])
MARKET = "%%MatrixMarket matrix coordinate integer general\n%\n4 3 12\n" + "".join(
    f"{i + 1} {j + 1} {x}\n" for (i, j), x in np.ndenumerate(X)
)
JUNK = [
    b'"',
    b'""',
    b",",
    b";",
    b"\t",
    b" ",
    b"\n",
    b"\r",
    b"\0",
    b"\x8f",
    b"\xe9",
    b"#",
    b"%",
    b"q",
    b"",
]

damaged = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


def damage(draw, data):
    """Put junk before, or in place of, a byte that is no digit; or two quotes; or cut a gzip."""
    places = st.sampled_from([found.start() for found in re.finditer(rb"\D", data)])
    at, kind = draw(places), draw(st.sampled_from(["insert", "replace", "quotes", "cut"]))
    if kind == "cut":
        packed = gzip.compress(data, mtime=0)
        return packed[: draw(st.integers(2, len(packed) - 1))]
    if kind == "quotes":
        first, second = sorted([at + 1, draw(places) + draw(st.integers(0, 1))])
        return b'"'.join([data[:first], data[first:second], data[second:]])
    return data[:at] + draw(st.sampled_from(JUNK)) + data[at + (kind == "replace") :]


def assert_clean_or_refused(result, expected):
    if result.exit_code:
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    elif "the header is one field short" not in result.stderr:
        assert_allclose(json.loads(result.stdout)["exact"]["loglik"], expected.loglik, rtol=1e-9)


@damaged
@given(data=st.data(), separator=st.sampled_from(",;\t| "), end=st.sampled_from(["\n", "\r\n"]))
def test_a_damaged_table(vebpm, data, separator, end):
    rows = [("area", "x", "people", "kind")]
    rows += [
        (f"p{name}", str(x), str(100 + 7 * x), "town")
        for name, x in zip("abcdefghijkl", X.flat, strict=True)
    ]
    text = "".join(separator.join(row) + end for row in rows)
    path = vebpm.file(damage(data.draw, text.encode()))
    assert_clean_or_refused(
        vebpm.run("fit", path, "--counts", "x", "--json"), vb.fit_exact(X.ravel())
    )


@damaged
@given(data=st.data())
def test_a_damaged_matrix_market_file(vebpm, data):
    path = vebpm.file(damage(data.draw, MARKET.encode()), "m.mtx")
    assert_clean_or_refused(vebpm.run("fit", path, "--json"), vb.fit_exact(X.T, X.sum(axis=0)))
