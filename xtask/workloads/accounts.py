"""One round per input line: look up and update random records in a heap of 500 MB."""

import random
import sys

COUNT: int = 1_350_000
ACCOUNTS: dict[str, dict[str, float]] = {
    f"account-{number}": {"balance": number * 1.5, "limit": number * 0.25, "visits": float(number)}
    for number in range(COUNT)
}
NAMES: list[str] = list(ACCOUNTS)
dice = random.Random(1)
for _ in sys.stdin:
    total = 0.0
    for name in dice.choices(NAMES, k=40_000):
        account = ACCOUNTS[name]
        account["visits"] += 1
        total += min(account["balance"], account["limit"] * account["visits"])
    print(total, "\nROUND_END", flush=True)
