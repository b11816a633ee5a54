FROM scratch AS assets
COPY config /etc/task
WORKDIR /empty
ADD bundle.tar.gz /unpacked

FROM debian-test:12
COPY --from=assets /etc/task /assets/task
COPY --from=assets /unpacked /assets/unpacked
COPY --from=assets /empty /assets/empty
