#!/bin/sh
# Usage: nats-setup.sh OWNER TLS_DIRECTORY DATA_DIRECTORY...
# Generate the NATS certificate if it is missing, and chown its key and the data directories.
set -eu
owner=$1
cd "$2"
shift 2
chown "$owner" "$@"
[ -f tls.crt ] && exit

ca_key=$(mktemp)
trap 'rm "$ca_key"' EXIT
issue_certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 "$@"
}
issue_certificate -subj /CN=amserve-nats-ca -keyout "$ca_key" -out ca.crt \
    -addext keyUsage=critical,keyCertSign
rm -f tls.key
issue_certificate -subj /CN=amserve-nats -keyout tls.key -out tls.new \
    -CA ca.crt -CAkey "$ca_key" \
    -addext basicConstraints=critical,CA:FALSE \
    -addext extendedKeyUsage=serverAuth,clientAuth \
    -addext subjectAltName=DNS:nats-0,DNS:nats-1,DNS:nats-2,DNS:localhost
chown "$owner" tls.key
mv tls.new tls.crt
