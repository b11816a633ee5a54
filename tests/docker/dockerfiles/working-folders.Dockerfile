FROM debian-test:12
WORKDIR /first
WORKDIR second
WORKDIR ../third
RUN pwd > here
WORKDIR /removed
RUN rmdir /removed
RUN touch made-again
ENV DIR=/from/variable
WORKDIR $DIR
USER nobody
WORKDIR /made/last
