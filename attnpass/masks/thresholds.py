"""How low a fill or a bias must be to mean each thing. No other Python file has such a number."""

# A score this far below its row's highest has a weight of zero in float32.
UNDERFLOW = 104.0
# Above this a fill is within reach of ordinary scores, which the report warns of.
LEAVES_WEIGHT = -20.0
# An added value below this is a mask's fill and not a bias. Either reading is exact; this one is faster.
# The CPU kernel has the same number as kFaint.
FAINT = -1000.0
# Beside a fill down to here, float32 keeps as much of a row's log-sum-exp as it does of eager's scores.
MODERATE = -65504.0
# A score overwritten with this much has no weight beside a visible one. bfloat16 stores -1e9 as -9.98e8.
WEIGHTLESS = -9.9e8
# Adding this much to a score leaves nothing of the score.
SWALLOWING = -1e30
# No finite float32 score makes up for this much.
UNBEATABLE = -3e38
