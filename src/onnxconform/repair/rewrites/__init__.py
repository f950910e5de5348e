"""Operators that exporters get wrong or lack, each written with ones that they get right.

A rewrite takes the arguments of the function that it replaces, and gives the same result up to
rounding, or `NotImplemented` for a call that needs none or that it cannot take. Its source goes
into a fix's script, so it uses only torch, `math` and the other functions here. A size may be a
traced tensor or a `SymInt`, on which it must not branch.
"""
