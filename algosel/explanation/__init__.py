"""Why a candidate was chosen and what limits it, as data. `algosel.report` lays it out."""
