; One function for each shape of loop. Each runs its loop's header %n times, so it takes %n - 1 back-edges.

target triple = "x86_64-pc-linux-gnu"

define i32 @no_loop(i32 %n) {
  ret i32 %n
}

define i32 @bottom_tested(i32 %n) {
entry:
  br label %loop
loop:
  %i = phi i32 [ 1, %entry ], [ %next, %loop ]
  %next = add i32 %i, 1
  %again = icmp slt i32 %i, %n
  br i1 %again, label %loop, label %done
done:
  ret i32 %i
}

; Odd turns go back through one latch, and even turns through another.
define i32 @two_latches(i32 %n) {
entry:
  br label %loop
loop:
  %i = phi i32 [ 1, %entry ], [ %next, %odd ], [ %next, %even ]
  %next = add i32 %i, 1
  %again = icmp slt i32 %i, %n
  br i1 %again, label %body, label %done
body:
  %is_odd = trunc i32 %i to i1
  br i1 %is_odd, label %odd, label %even
odd:
  br label %loop
even:
  br label %loop
done:
  ret i32 %i
}

; Two cases of a switch are the same back-edge.
define i32 @switch_latch(i32 %n) {
entry:
  br label %loop
loop:
  %i = phi i32 [ 1, %entry ], [ %next, %loop ], [ %next, %loop ]
  %next = add i32 %i, 1
  %again = icmp slt i32 %i, %n
  %parity = and i32 %i, 1
  %case = select i1 %again, i32 %parity, i32 2
  switch i32 %case, label %done [ i32 0, label %loop
                                  i32 1, label %loop ]
done:
  ret i32 %i
}

; The cycle has two ways in, so neither block dominates the other.
define i32 @irreducible(i32 %n) {
entry:
  %usual = icmp sgt i32 %n, 0
  br i1 %usual, label %first, label %second
first:
  %i = phi i32 [ 1, %entry ], [ %next, %second ]
  br label %second
second:
  %j = phi i32 [ 0, %entry ], [ %i, %first ]
  %next = add i32 %j, 1
  %again = icmp slt i32 %j, %n
  br i1 %again, label %first, label %done
done:
  ret i32 %j
}

; This back-edge cannot be split, so its trigger counts the entry too.
define i32 @computed_goto(i32 %n) {
entry:
  br label %loop
loop:
  %i = phi i32 [ 1, %entry ], [ %next, %loop ]
  %next = add i32 %i, 1
  %again = icmp slt i32 %i, %n
  %target = select i1 %again, ptr blockaddress(@computed_goto, %loop), ptr blockaddress(@computed_goto, %done)
  indirectbr ptr %target, [ label %loop, label %done ]
done:
  ret i32 %i
}
