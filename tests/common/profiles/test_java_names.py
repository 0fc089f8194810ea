"""What is made at run time, or numbered by a compiler, has one name in every run."""

import pytest

from fleetprof.profiles.java_names import method_name


@pytest.mark.parametrize(
    ("owner", "method", "name"),
    [
        ("com/shop/Cart", "total", "com.shop.Cart.total"),
        ("Cart$$Lambda$14+0x0000000800c03000", "apply", "Cart$$Lambda.apply"),
        ("Cart$$Lambda+0x00007f5c0c000a00", "apply", "Cart$$Lambda.apply"),
        ("Cart$$Lambda$3", "apply", "Cart$$Lambda.apply"),
        ("Cart", "lambda$total$12", "Cart.lambda$total"),
        ("Cart", "lambda$total$9a3c11f0$1", "Cart.lambda$total"),
        ("CartKt", "total$lambda$2$lambda$1", "CartKt.total$lambda"),
        ("Cart", "$anonfun$total$2", "Cart.$anonfun$total"),
        ("a/LambdaForm$MH012", "invoke", "a.LambdaForm$MH.invoke"),
        ("jdk/proxy2/$Proxy31", "total", "jdk.proxy.$Proxy.total"),
        ("sun/reflect/GeneratedMethodAccessor7", "go", "sun.reflect.GeneratedMethodAccessor.go"),
        ("Cart$$EnhancerBySpringCGLIB$$1f0a33c9", "total", "Cart$$EnhancerBySpringCGLIB.total"),
        ("Cart$HibernateProxy$k3XbQ9zA", "total", "Cart$HibernateProxy.total"),
    ],
)
def test_addresses_and_counters_are_left_out(owner, method, name):
    assert method_name(owner, method) == name


@pytest.mark.parametrize("owner", ["Cart$1", "Sha256", "FieldAccessor2"])
def test_a_number_that_a_class_was_compiled_with_stays(owner):
    assert method_name(owner, "step2") == f"{owner}.step2"
