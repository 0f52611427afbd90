# shellcheck shell=bash disable=SC2154
# gdb is C++ from GCC, and reports every error by throwing an exception. No process is started.
for function in luaV_execute luaH_resize llex str_format luaK_posfix singlestep; do
    printf '%s\n' "info scope $function" "disassemble /s $function" "ptype $function" "break $function" \
        "print $function.member" "print 1 / 0" "print *(struct Table *) 0" "frame 3" "print (1 +" "list nowhere.c:1"
done >commands
printf '%s\n' "ptype /o struct global_State" "info functions ^luaD" "info types Proto" "info breakpoints" >>commands
"$file" -nx -q -iex 'set debuginfod enabled off' -iex 'set confirm off' --data-directory=/usr/share/gdb "$lua" <commands 2>&1
