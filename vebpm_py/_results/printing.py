"""A fit's estimates, as `Fit.to_dict` names them, in a short table."""

from collections import Counter
from typing import Any

from vebpm_py._common.display import number, table
from vebpm_py._model.model import Model
from vebpm_py._results.status import MEANING, Status

_SHOWN = 5


def describe_vector(model: Model, size: int, fields: dict[str, Any]) -> str:
    covariates, objective = model.names[1:-1], model.likelihood.objective
    keys, status = ["mean", *(f"coef_{name}" for name in covariates), "var"], fields["status"]
    columns: list[list[Any]] = [
        ["", "mean", *covariates, "var"],
        ["estimate", *map(fields.get, keys)],
    ]
    if "se_mean" in fields:
        columns.append(["std. error", *(fields[f"se_{key}"] for key in keys)])
        if covariates:
            columns.append(
                [
                    "z",
                    "",
                    *(
                        f"{fields[key] / fields[f'se_{key}']:.2f}".replace("nan", "n/a")
                        for key in keys[1:-1]
                    ),
                    "",
                ]
            )
    columns.append(["", *("held" * (key in model.held) for key in keys)])
    lines = [
        f"{model.likelihood.method.title()} fit of {size:,} rows: {status}",
        table(list(zip(*columns, strict=True))),
        f"  {objective} {number(fields[objective])}",
    ]
    if status == Status.BOUNDARY and "se_var" in fields:
        lines.append(f"  Note: {MEANING[status]}; it has no standard error there.")
    elif status in MEANING:
        lines.append(f"  Note: {MEANING[status]}.")
    return "\n".join(lines)


def describe_columns(
    kind: str, shape: tuple[int, ...], names: list[Any], fields: dict[str, Any]
) -> str:
    tally = [f"{count:,} {status}" for status, count in Counter(fields["status"]).most_common()]
    title = f"{kind} fit of {shape[0]:,} rows x {shape[1]:,} columns: {', '.join(tally)}"
    shown = [key for key in ("mean", "var", "se_var", "loglik", "elbo", "status") if key in fields]
    rows = zip(names[:_SHOWN], *(fields[key] for key in shown), strict=False)
    more = ["  ..."] if len(names) > _SHOWN else []
    return "\n".join([title, table([("column", *shown), *rows]), *more])
