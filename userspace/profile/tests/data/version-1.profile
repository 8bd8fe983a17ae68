{"format":"reopt-profile","version":1,"kind":"instrumented","modules":2,"duration_ns":10000000000,"duty_cycle":0.05,"sample_period_ns":1000000}
{"module":{"build_id":"aa01","path":"/usr/bin/shop","main":true}}
{"function":{"start":4096,"end":4224,"coverage":"counted","deoptimizations":{"side exit":3}}}
{"function":{"start":4224,"end":4256,"coverage":{"unknown":"restartable sequence"}}}
{"function":{"start":4256,"end":4288,"coverage":{"partial":"already running"}}}
{"block":[4096,4112,410]}
{"block":[4112,4120,380]}
{"block":[4120,4136,300]}
{"block":[4136,4152,70]}
{"block":[4152,4168,40]}
{"block":[4168,4176,0]}
{"block":[4256,4272,0]}
{"block":[4272,4288,9]}
{"branch":[4110,4152,4112,30,380]}
{"branch":[4150,4096,4152,10,60]}
{"branch":[4174,4096,4176,0,0]}
{"site":{"address":4117,"end":4120,"kind":"indirect_jump","targets":{"counts":[[[0,4120],300],[[0,4136],70],[[0,4152],10]],"others":0},"cases":[4136,4120,4152,4136,4168],"guard":[4110,4152]}}
{"site":{"address":4134,"end":4136,"kind":"indirect_call","targets":{"counts":[[[0,4224],90],[[1,8192],200]],"others":10},"receivers":{"counts":[[[0,16400],150],[[1,20496],120]],"others":30},"thrown":true}}
{"site":{"address":4140,"end":4145,"kind":"call","targets":{"counts":[[[0,4256],70]],"others":0},"thrown":false}}
{"site":{"address":4163,"end":4168,"kind":"call"}}
{"loop":{"header":4096,"iterations":10,"exits":4,"paths":[[[4096,4112,4136],5,10]]}}
{"module":{"build_id":"bb02","path":"/usr/lib/libcart.so","main":false}}
{"function":{"start":8192,"end":8208,"coverage":"counted"}}
{"block":[8192,8208,200]}
{"stack":[[[0,4100]],2]}
{"stack":[[[1,8196],[0,4135]],7]}
{"context":[[[0,4134]],[1,8192],200]}
{"end":{"records":26}}
