FROM debian-test:12
ADD bundle.tar /plain
ADD bundle.tar.gz /gz/
ADD bundle.tar.bz2 /bz2/
ADD bundle.tar.xz /opt
COPY bundle.tar.gz /copied/
ADD fake.tar.gz /fake/
RUN test /gz/pkg/tool -ef /gz/pkg/same
