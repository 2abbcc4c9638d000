"""The kinds of effect, one in each file, behind the interface of `effect.Effect`."""
