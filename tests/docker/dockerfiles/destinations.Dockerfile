FROM debian-test:12
RUN mkdir /existing && echo old > /existing/app.conf && echo old > /replaced
COPY config/app.conf /existing
COPY config/app.conf /renamed.conf
COPY config/app.conf /replaced
COPY config/app.conf /new/
WORKDIR /a/b
COPY config/app.conf ../up
COPY config/app.conf .
COPY empty ./made
COPY /config/./app.conf relative/
