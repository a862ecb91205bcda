"""XGLM asks for the cache's length to see if its table of positions must grow, which within a context it needn't."""

from etkit.capture.families.mpt import WithoutLength

FAMILY = WithoutLength
