v1
@build-id.1 5f0c9a7e
@code.1 7d0e41c6b2a9f358
@bypass.1 plt
@cold.1 stays
@frames.1 deferred
@align.1 cache-lines
@align.1 branches
@align.1 huge-pages
m lib/io.c
f fill fill_alias
p 1 3 4
p 4 2
c 1 3.1 4.1 6
c 0 2 3 4 2.1 5
g 0:90,1:80,2:10 1:80,3.1:80 5:0
h 0:a4c72d6143f0000 1:ff
t 4,1
i 1,0 fill,4,1
@address.1 401a30
@keep.1 place
@call.1 4 refill 80
@inline.1 3 is_full
@blocks.2 jA6Bu0RxznCIAHAC0WqIfxSuPF
m lib/net.c
u a7b138f777ef9913
f fill
c 0 1
