# escape=`
FROM debian-test:12
ENV WINDOWS=C:\tools `
    LITERAL=`$HOME
RUN printf '%s\n' "$WINDOWS" `
    "$LITERAL" > /escaped
