# Commands for Redis: the players, queues and rankings of a game.
function send(line,  words, count, at) {
    count = split(line, words, " ")
    printf "*%d\r\n", count
    for (at = 1; at <= count; at++) printf "$%d\r\n%s\r\n", length(words[at]), words[at]
}

function pick(count) {
    state = (state * 16807) % 2147483647
    return int(state / 64) % count
}

BEGIN {
    state = 99
    for (round = 0; round < 22000; round++) {
        player = "player:" pick(6000); arena = pick(40)
        send("HSET " player " level " pick(60) " arena " arena)
        send("HGET player:" pick(6000) " level")
        send("RPUSH queue:" arena " " player)
        send("ZADD rank:" arena " " pick(100000) " " player)
        send("INCR total")
        send("GET flag:" pick(3000))
        if (round % 2 == 0) { send("LPOP queue:" pick(40)); send("SET flag:" pick(3000) " " round) }
        if (round % 3 == 0) { send("ZSCORE rank:" arena " " player); send("SADD online:" arena " " player) }
        if (round % 10 == 0) { send("ZRANK rank:" arena " " player); send("EXISTS " player) }
    }
}
