FROM debian-test:12
RUN mkdir -p /out/lib /out/bin && echo a > /out/lib/a.so.1 && ln -s a.so.1 /out/lib/a.so && touch /out/bin/x \
 && chown -R 11:12 /out/lib && chmod 700 /out/bin

FROM debian-test:12 AS runtime
ENV STAGE=runtime
WORKDIR /srv

FROM runtime
COPY --from=0 /out /whole
COPY --from=0 out/lib/*.1 ./libs/
COPY --from=0 --chown=3:4 /out/lib /owned
COPY --from=0 /out/lib/a.so followed
COPY --from=debian-test:12 /etc/debian_version /version
