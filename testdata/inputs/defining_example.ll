; The graph on which the profile format defines cloning. Compiled at -O0, block bN gets the id N:
; 0 -> 1, 2    1 -> 3    2 -> 3, 5    3 -> 4    4 -> 2, 6
target triple = "x86_64-pc-linux-gnu"

@format = private constant [4 x i8] c"%d \00"
@choices = internal global i32 0

declare i32 @printf(ptr, ...)

; Prints the block's number, and takes the next bit of @choices.
define internal i1 @visit(i32 %block) uwtable {
  call i32 (ptr, ...) @printf(ptr @format, i32 %block)
  %bits = load i32, ptr @choices
  %rest = lshr i32 %bits, 1
  store i32 %rest, ptr @choices
  %bit = trunc i32 %bits to i1
  ret i1 %bit
}

define void @example() uwtable {
b0:
  %to1 = call i1 @visit(i32 0)
  br i1 %to1, label %b1, label %b2
b1:
  call i1 @visit(i32 1)
  br label %b3
b2:
  %to3 = call i1 @visit(i32 2)
  br i1 %to3, label %b3, label %b5
b3:
  call i1 @visit(i32 3)
  br label %b4
b4:
  %to2 = call i1 @visit(i32 4)
  br i1 %to2, label %b2, label %b6
b5:
  call i1 @visit(i32 5)
  ret void
b6:
  call i1 @visit(i32 6)
  ret void
}

define i32 @main() uwtable {
entry:
  br label %again
again:
  %bits = phi i32 [ 0, %entry ], [ %next, %again ]
  store i32 %bits, ptr @choices
  call void @example()
  %next = add i32 %bits, 1
  %more = icmp ult i32 %next, 256
  br i1 %more, label %again, label %done
done:
  ret i32 0
}
