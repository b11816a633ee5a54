FROM debian-test:12
WORKDIR /first
WORKDIR second
WORKDIR ../third
RUN pwd > here
ENV DIR=/from/variable
WORKDIR $DIR
USER nobody
WORKDIR /made/last
