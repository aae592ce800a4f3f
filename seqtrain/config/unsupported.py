"""fairseq's flags that seqtrain lacks, and what to do instead."""

ADVICE: dict[str, str] = {
    "--user-dir": "seqtrain loads no plug-ins. Leave the flag out.",
}


def advice_for(flag: str) -> str | None:
    return ADVICE.get(flag)
