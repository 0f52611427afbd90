# Commands for Redis: the sessions, carts and best sellers of a shop.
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
    state = 1
    for (visit = 0; visit < 25000; visit++) {
        user = pick(4000); item = pick(900)
        send("SET session:" user " token-" state " EX 3600")
        send("GET session:" pick(5000))
        send("HINCRBY cart:" user " item" item " 1")
        send("ZINCRBY sellers 1 item" item)
        send("SADD seen:" user " " item)
        send("LPUSH recent:" user % 50 " item" item)
        send("INCRBY total " item)
        if (visit % 4 == 0) send("HGETALL cart:" user)
        if (visit % 8 == 0) { send("ZREVRANGE sellers 0 4"); send("LTRIM recent:" user % 50 " 0 19"); send("SISMEMBER seen:" user " 7") }
        if (visit % 16 == 0) { send("DEL cart:" user); send("EXPIRE seen:" user " 900") }
    }
}
