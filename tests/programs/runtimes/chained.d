/// Throws and catches through hot frames, and throws again while an exception is on its way, which chains the two.
module chained;

alias Round = extern (C) ulong function(ulong);
extern (C) int host_rounds(Round round);
extern (C) int met_here();

__gshared ulong trail;

pragma(inline, false) ulong grind(ulong value, bool fails) {
    foreach (i; 0 .. 20_000)
        value = (value ^ value >> 29) * 1_000_003 + i;
    met_here();
    if (fails)
        throw new Exception("failed");
    return value;
}

pragma(inline, false) ulong relay(ulong value, int step) {
    scope (exit)
        trail += grind(value, step % 4 == 0);
    return grind(value + 70_000, step % 2 == 0);
}

extern (C) ulong oneRound(ulong seed) {
    trail = 0;
    foreach (step; 0 .. 8) {
        try
            seed = relay(seed, step);
        catch (Exception caught)
            seed += caught.next is null ? 70_001 : 70_002;
    }
    return seed ^ trail;
}

int main() {
    return host_rounds(&oneRound);
}
