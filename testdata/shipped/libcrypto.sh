# shellcheck shell=bash disable=SC2154
# Digests, ciphers, keys and certificates. Of what is random, only the verdict is printed.
data=/usr/lib/x86_64-linux-gnu/libc.so.6
for digest in md5 sha1 sha256 sha512 sha3-256 blake2b512 sm3 ripemd160; do
    openssl dgst "-$digest" -hmac key "$data"
done
for cipher in aes-128-cbc aes-256-ctr chacha20 camellia-192-cfb aria-128-cbc sm4-cbc des3; do
    openssl enc "-$cipher" -pbkdf2 -nosalt -k secret -base64 -in "$data" -out sealed
    openssl enc "-$cipher" -pbkdf2 -nosalt -k secret -base64 -in sealed -d | cmp - "$data"
    sha256sum sealed
done
openssl kdf -keylen 32 -kdfopt pass:secret -kdfopt salt:pepper -kdfopt n:4096 -kdfopt r:8 -kdfopt p:1 SCRYPT
openssl prime 170141183460469231731687303715884105727
for kind in rsa:2048 ed25519 ed448 'ec -pkeyopt group:P-256' 'ec -pkeyopt group:P-384'; do
    read -ra words <<<"$kind"
    openssl req -x509 -newkey "${words[@]}" -noenc -subj /CN=example -keyout key -out certificate 2>/dev/null
    openssl pkey -in key -check -noout
    openssl verify -check_ss_sig -CAfile certificate certificate
    openssl x509 -in certificate -noout -subject -ext basicConstraints
done
